// Where requests for evictable buffers wait for room on a GPU.
#ifndef BUFSRV_SERVER_STORE_ROOM_LINE_H_
#define BUFSRV_SERVER_STORE_ROOM_LINE_H_

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "common/util/mutex.h"
#include "server/store/catalog.h"

namespace bufsrv::server {

// Each GPU has a line, and a thread that tries its requests in the order that they came. A request
// takes all of its room or none, so no two wait for each other.
//
// Later requests may pass one that has no room, unless it waits only for recent holds. Then they
// stay behind it until their own deadlines, so that those holds end and no new ones begin. A hold
// is recent if it is younger than 2 seconds, or than half of the request's wait. So a holder that
// stays does not close the line, and holders that come and go cannot keep a request out for ever.
//
// Thread-safe.
class RoomLine {
 public:
  struct Request {
    // Gets the buffer onto the GPU. ResourceExhausted if there is no room now.
    std::function<absl::StatusOr<EntryPtr>()> attempt;
    // Whether it would have room once the holds granted after that time had ended.
    std::function<bool(absl::Time)> waits_for_holds_since;
    absl::Time deadline;  // It is tried at least once.
    // Takes the last attempt's result. It runs under the line's lock, so it must not block.
    std::function<void(absl::StatusOr<EntryPtr>)> done;
  };
  using Place = std::pair<int, uint64_t>;  // a GPU, and a number

  RoomLine() = default;
  ~RoomLine();

  // None of these waits.
  Place Join(Device device, Request request);
  // After this, the request's `done` is neither running nor to come.
  void Leave(const Place& place);
  bool IsEmpty(Device device);
  // Says that there may be room now.
  void Nudge();

 private:
  struct Waiter {
    Request request;
    absl::Time joined;
  };
  struct Line {
    std::map<uint64_t, std::shared_ptr<const Waiter>> waiters;  // the earliest first
    std::thread thread;
  };

  void Serve(Line& line);
  // Tries the requests in order, until one is done. Returns whether one is.
  bool RunRound(Line& line) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<int64_t> waiting_ = 0;
  Mutex mutex_;
  CondVar changed_;
  uint64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<int, Line> lines_;  // by GPU; guarded by mutex_ until it stops
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_ROOM_LINE_H_
