// The calling side of a served name.
#ifndef BUFSRV_CLIENT_CPP_CALL_CALLER_H_
#define BUFSRV_CLIENT_CPP_CALL_CALLER_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>

#include "client/cpp/call/stub_slots.h"
#include "client/cpp/runtime/bell_pause.h"
#include "client/cpp/runtime/fence.h"

namespace bufsrv::internal {

// What copies of a Stub share. It joins the name at the first call, and again after a restart of
// the daemon or in a forked child. Thread-safe.
class Caller {
 public:
  // InvalidArgument for a bad name, or a closed client. It does not ask the daemon.
  static absl::StatusOr<std::shared_ptr<Caller>> Make(Target target);
  explicit Caller(Target target) : target_(std::move(target)) {}
  Caller(Caller&&) = delete;
  ~Caller() { current_.Destroy(); }

 private:
  friend class OutgoingCall;

  struct Current {
    // Null unless the stub has joined, and is not over.
    std::shared_ptr<StubSlots> Get();
    // Forgets these slots, unless others have taken their place.
    void Forget(const std::shared_ptr<StubSlots>& old);

    Mutex mutex;
    std::shared_ptr<StubSlots> slots ABSL_GUARDED_BY(mutex);
  };
  struct Shared {
    const std::shared_ptr<Current> current = std::make_shared<Current>();
  };

  const std::shared_ptr<Current>& current() { return current_.Get().current; }
  absl::Status Join(const Interruption& interruption);

  const Target target_;
  PerProcess<Shared> current_;
  std::atomic<std::chrono::nanoseconds> next_spin_ = BellPause::kLongSpin;
};

// One call, from its request to its reply. It sends the request again if a replica or the daemon
// dies, so that must not change meanwhile. Destroying it withdraws the call. One thread at a time
// may use it.
//
// A failure of the function is Unknown, with its text. The other codes are those of client.h.
class OutgoingCall {
 public:
  struct Options {
    absl::Duration timeout;
    // Whether a small reply stays on the host, for a caller that can upload it without waiting.
    bool uploads_small_reply = false;
    // For a caller that does not use Finish(): see Advance(). It runs on any thread, and must only
    // signal.
    std::function<void()> notify = nullptr;
  };

  // The request is read after the GPU work that the process has queued by now.
  static absl::StatusOr<std::unique_ptr<OutgoingCall>> Start(std::shared_ptr<Caller> caller,
                                                             Message request, Options options);
  OutgoingCall(std::shared_ptr<Caller> caller, Message request, Manifest manifest, Fence written,
               Options options);
  OutgoingCall(OutgoingCall&&) = delete;
  ~OutgoingCall();

  // Waits for the reply.
  absl::StatusOr<Message> Finish();

  // The same in steps, for an event loop.

  enum class Next : uint8_t {
    kWait,  // until `notify` is called, or the time is up
    kStep,  // Call Step().
    kDone,  // Call TakeReply().
  };
  // Does all that neither waits nor copies much. Only this makes the call visible to replicas.
  absl::StatusOr<Next> Advance() { return Named(AdvanceQuickly()); }
  // Does what may block: it connects, allocates, waits for the GPU, or copies.
  absl::Status Step() { return Named(StepOrRecover()); }
  Message TakeReply() { return std::move(reply_); }
  // The failure for a call whose time is up.
  absl::Status TimedOut() const { return Named(ExplainTimeout()); }

 private:
  enum Stage : uint8_t { kUnjoined, kInLine, kAdmitted, kFilled, kSubmitted, kAnswered, kDone };

  template <typename Result>
  Result Named(Result result) const {
    if (result.ok()) return result;
    return Annotate("calling " + Quote(caller_->target_.name), std::move(result));
  }
  StubSlots::Slot& slot() const { return *turn_.slot; }
  bool IsLate() const { return interruption_.time_left() <= absl::ZeroDuration(); }

  absl::StatusOr<Next> AdvanceQuickly();
  // Notes how a submitted call has been settled, if it has.
  absl::Status Collect();
  void Submit();
  bool IsQuick() const;
  absl::Status StepOrRecover();
  absl::Status Fill();
  // Makes the copies once `written_` has ended.
  absl::Status CopyRequest(absl::Span<const kernels::Pair> pairs);
  absl::Status AwaitFence(const Fence& fence) const;
  absl::Status Read();
  absl::Status Await();
  // Gives up the slot, or the place in line.
  void Leave();
  absl::Status ExplainTimeout() const;

  const Birth birth_;
  const std::shared_ptr<Caller> caller_;
  const Message request_;
  const Manifest manifest_;
  const Fence written_;
  const absl::Duration timeout_;
  const bool uploads_small_reply_;
  const absl::Time arrival_ = MonotonicNow();
  const Interruption interruption_;

  Stage stage_ = kUnjoined;
  std::shared_ptr<StubSlots> slots_;  // from kInLine to kAnswered
  StubSlots::Turn turn_;
  int deaths_ = 0;
  absl::Status obstacle_;  // why the last step was in vain
  Message reply_ = {};
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CALL_CALLER_H_
