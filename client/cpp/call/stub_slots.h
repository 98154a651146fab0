// One stub's slots and their buffers, and the line of calls that wait for a slot.
#ifndef BUFSRV_CLIENT_CPP_CALL_STUB_SLOTS_H_
#define BUFSRV_CLIENT_CPP_CALL_STUB_SLOTS_H_

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/call/membership.h"
#include "client/cpp/runtime/watch.h"

namespace bufsrv::internal {

// Bounds a stub's memory: it has at most ring::kCallsPerStub calls in flight, whose requests have
// at most kMostBytes unless there is only one. Later calls get their slots in order. Buffers stay
// with a slot for its next call, within the same bound. Thread-safe.
class StubSlots {
 public:
  static constexpr int64_t kMostBytes = 256 << 20;

  struct Turn;
  struct Slot {
    ring::CallSlot* shared;
    CallBuffers buffers = {};  // While it has a turn, that call's own.

    // The rest is guarded by StubSlots.
    int index;
    Turn* turn = nullptr;
    int64_t request_bytes = 0;
    int64_t kept_bytes = 0;
    absl::Time last_used = {};
  };

  // One call's claim, between Enter() and Leave().
  struct Turn {
    int64_t bytes = 0;
    // If set, it is called when the turn gets a slot, its call is settled, or the stub is over. It
    // runs on any thread, and must only signal.
    std::function<void()> notify;
    std::atomic<Slot*> slot = nullptr;
    ring::Bell admitted = {};              // rings when `slot` is set
    std::atomic<bool> is_awaited = false;  // Its call waits, and `notify` is still due.
    std::list<Turn*>::iterator in_line;
  };

  StubSlots(std::unique_ptr<Membership> membership, std::shared_ptr<const std::atomic<bool>> closed)
      : membership_(std::move(membership)),
        closed_(std::move(closed)),
        stub_(membership_->page().stubs[membership_->index()]) {}

  // Has a watch call `look`, which must call Tend(). Call it once, before Enter().
  absl::Status StartWatch(Watch::Look look);

  const Membership& membership() const { return *membership_; }
  // Whether the daemon has gone, or the client is closed.
  bool is_over() const { return !membership_->connection().alive() || *closed_; }

  void Enter(Turn& turn);
  // Gives up the place in line, or withdraws the call and gives up its slot. Never blocks.
  void Leave(Turn& turn);
  // Tells the replicas which buffers the slot has now.
  void PublishBuffers(const Slot& slot) const;
  void DropBuffers(Slot& slot) const;

  // Notifies turns, frees the slots of withdrawn calls that have been settled, and drops the
  // buffers of idle slots.
  ring::Readiness Tend();

 private:
  // Returns false while a replica has the slot's call.
  bool TryFree(Slot& slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Admit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Trim(Slot& slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool NeedsBell() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return notified_turns_ > 0 || !withdrawn_.empty();
  }

  const std::unique_ptr<Membership> membership_;
  const std::shared_ptr<const std::atomic<bool>> closed_;
  ring::StubPage& stub_;

  Mutex mutex_;
  std::optional<Watch> watch_ ABSL_GUARDED_BY(mutex_);
  bool hears_bell_ ABSL_GUARDED_BY(mutex_) = true;  // the watch
  std::deque<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  std::vector<Slot*> free_ ABSL_GUARDED_BY(mutex_);  // The last is the best to use next.
  std::vector<Slot*> withdrawn_ ABSL_GUARDED_BY(mutex_);
  std::list<Turn*> line_ ABSL_GUARDED_BY(mutex_);
  int64_t notified_turns_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t request_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t kept_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CALL_STUB_SLOTS_H_
