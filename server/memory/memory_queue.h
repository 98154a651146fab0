// Where every request waits for memory.
#ifndef BUFSRV_SERVER_MEMORY_MEMORY_QUEUE_H_
#define BUFSRV_SERVER_MEMORY_MEMORY_QUEUE_H_

#include <atomic>
#include <functional>
#include <latch>
#include <map>
#include <memory>
#include <thread>

#include "common/util/mutex.h"
#include "server/memory/allocator.h"
#include "server/util/cancellation.h"

namespace bufsrv::server {

// Takes the result of an operation that may end later, on another thread. It runs with no lock
// held.
template <typename T>
using Done = std::function<void(absl::StatusOr<T>)>;

// Calls `start` with a callback, and returns the result that the callback is given. It waits until
// the callback has been dropped, so that no other thread still shares what the result refers to.
template <typename Result, typename Start>
Result Await(Start start) {
  Result result = absl::CancelledError();
  std::latch dropped(1);
  std::shared_ptr<Result> share(&result, [&](Result*) { dropped.count_down(); });
  start([share = std::move(share)](Result value) { *share = std::move(value); });
  dropped.wait();
  return result;
}

// Each device has a queue, and a thread that tries its requests in the order that they came. A
// request takes all of its memory or none, so no two wait for each other.
//
// Later requests pass one that has no room, except while that request has *priority*, and would
// have room once recently started uses had ended. Then they stay behind it until their own
// deadlines, so that those uses end and no new ones start. A request has priority for its first
// 2 seconds, and again each time that its wait doubles: at 4, 8, 16... seconds, for a quarter of
// the wait so far and at least 2 seconds. So neither side can keep the other out for ever, and a
// request that waits for a lasting buffer delays nobody.
//
// Thread-safe.
class MemoryQueue {
 public:
  struct Request {
    Device device;
    int64_t bytes;
    // It is tried at least once. It also waits up to `unmap_wait` for memory that is being freed.
    absl::Duration timeout;
    // Does the request's work. A failure that has a Shortage must change nothing.
    std::function<absl::Status()> attempt;
    // Takes the last attempt's status, unless the request has been cancelled. It is dropped last.
    std::function<void(absl::Status)> done;
  };
  // Returns the bytes that eviction could free on the device, once the holds that were granted
  // after that time had ended.
  using EvictableBytes = std::function<int64_t(Device, absl::Time)>;

  MemoryQueue(Allocator& allocator, absl::Duration unmap_wait, EvictableBytes evictable_bytes);
  // Drops the requests that still wait.
  ~MemoryQueue();

  // Returns a buffer from the pool, or null. While others wait, only a request with no timeout,
  // which would pass them anyway, gets one. Never waits, and never calls the driver.
  std::shared_ptr<Block> AllocateFromPool(const BlockSpec& spec, absl::Duration timeout);
  // Makes a buffer. If nobody waits, the first attempt is made on the calling thread, so the call
  // may wait for the driver.
  void Allocate(const BlockSpec& spec, absl::Duration timeout, const Cancellation& cancellation,
                Done<std::shared_ptr<Block>> done);
  // The same, but it returns the result. The device's own thread must not call it.
  absl::StatusOr<std::shared_ptr<Block>> AllocateAndWait(const BlockSpec& spec,
                                                         absl::Duration timeout = {}) {
    return Await<absl::StatusOr<std::shared_ptr<Block>>>(
        [&](const auto& done) { Allocate(spec, timeout, {}, done); });
  }
  // Adds a request to the end of its device's queue. Never waits.
  void Enqueue(Request request, const Cancellation& cancellation);

  bool IsEmpty(Device device);
  // Has the requests tried again, since there may be room now.
  void Retry();

 private:
  struct Waiter {
    Request request;
    absl::Time joined;
    // The first of its latest run of kBeingFreed failures. Only the device's thread uses it.
    absl::Time freeing_since = absl::InfiniteFuture();
  };
  struct Queue {
    std::map<uint64_t, std::shared_ptr<Waiter>> waiters;  // the earliest first
    std::thread thread;
  };
  // Which later requests must stay behind one that has no room.
  enum class Barrier : uint8_t { kNone, kUntilDeadline, kAll };

  void Serve(Queue& queue);
  // Tries each request that is in the queue now, in order.
  void RunRound(Queue& queue);
  // Removes a request. Returns null if it has left already.
  std::shared_ptr<Waiter> Remove(Queue& queue, uint64_t number);
  Barrier BarrierBehind(const Waiter& waiter, Shortage shortage);

  Allocator& allocator_;
  const absl::Duration unmap_wait_;
  const EvictableBytes evictable_bytes_;

  std::atomic<int64_t> waiting_ = 0;
  Mutex mutex_;
  CondVar changed_;
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t retries_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<int, Queue> queues_;  // by device index; guarded by mutex_ until it stops
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_MEMORY_QUEUE_H_
