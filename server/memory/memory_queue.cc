#include "server/memory/memory_queue.h"

#include <algorithm>
#include <bit>

#include "common/util/status.h"
#include "common/util/trace.h"

namespace bufsrv::server {

MemoryQueue::MemoryQueue(Allocator& allocator, absl::Duration unmap_wait,
                         EvictableBytes evictable_bytes)
    : allocator_(allocator), unmap_wait_(unmap_wait), evictable_bytes_(std::move(evictable_bytes)) {
  allocator_.SetOnRoom([this] { Retry(); });
}

MemoryQueue::~MemoryQueue() {
  allocator_.SetOnRoom([] {});
  {
    MutexLock lock(&mutex_);
    is_stopping_ = true;
    changed_.SignalAll();
  }
  for (auto& [index, queue] : queues_) queue.thread.join();
}

std::shared_ptr<Block> MemoryQueue::AllocateFromPool(const BlockSpec& spec,
                                                     absl::Duration timeout) {
  if (timeout > absl::ZeroDuration() && !IsEmpty(spec.device)) return nullptr;
  return allocator_.Allocate(spec, {}, /*from_pool_only=*/true).value_or(nullptr);
}

void MemoryQueue::Allocate(const BlockSpec& spec, absl::Duration timeout,
                           const Cancellation& cancellation, Done<std::shared_ptr<Block>> done) {
  if (std::shared_ptr<Block> pooled = AllocateFromPool(spec, timeout)) {
    return done(std::move(pooled));
  }
  if (IsEmpty(spec.device)) {
    absl::StatusOr<std::shared_ptr<Block>> block = allocator_.Allocate(spec);
    if (ShortageOf(block.status()) == Shortage::kNone) return done(std::move(block));
  }
  const auto block = std::make_shared<std::shared_ptr<Block>>();
  const auto attempt = [this, spec, block]() -> absl::Status {
    ASSIGN_OR_RETURN(*block, allocator_.Allocate(spec));
    return absl::OkStatus();
  };
  const auto finish = [block, done = std::move(done)](absl::Status status) {
    status.ok() ? done(std::move(*block)) : done(std::move(status));
  };
  Enqueue({spec.device, Pool::AllocationSizeFor(spec.layout.nbytes()), timeout, attempt, finish},
          cancellation);
}

void MemoryQueue::Enqueue(Request request, const Cancellation& cancellation) {
  mutex_.Lock();
  Queue& queue = queues_[request.device.index()];
  if (!queue.thread.joinable()) queue.thread = std::thread([this, &queue] { Serve(queue); });
  const uint64_t number = ++last_number_;
  queue.waiters[number] = std::make_shared<Waiter>(Waiter{std::move(request), MonotonicNow()});
  ++waiting_;
  changed_.SignalAll();
  mutex_.Unlock();
  cancellation.OnCancel([this, &queue, number] { Remove(queue, number); });
}

std::shared_ptr<MemoryQueue::Waiter> MemoryQueue::Remove(Queue& queue, uint64_t number) {
  MutexLock lock(&mutex_);
  auto removed = queue.waiters.extract(number);
  if (removed.empty()) return nullptr;
  --waiting_;
  return std::move(removed.mapped());
}

bool MemoryQueue::IsEmpty(Device device) {
  if (waiting_ == 0) return true;
  MutexLock lock(&mutex_);
  const auto found = queues_.find(device.index());
  return found == queues_.end() || found->second.waiters.empty();
}

void MemoryQueue::Retry() {
  if (waiting_ == 0) return;
  MutexLock lock(&mutex_);
  ++retries_;
  changed_.SignalAll();
}

MemoryQueue::Barrier MemoryQueue::BarrierBehind(const Waiter& waiter, Shortage shortage) {
  if (shortage == Shortage::kClientLimit) return Barrier::kNone;
  const absl::Time now = MonotonicNow();
  // Memory that is being freed for this request must not go to a later one.
  if (shortage == Shortage::kBeingFreed && now < waiter.freeing_since + kPromptUnmap) {
    return Barrier::kAll;
  }
  const auto waited = static_cast<uint64_t>(absl::ToInt64Seconds(now - waiter.joined));
  const absl::Duration start = absl::Seconds(waited < 4 ? 0 : std::bit_floor(waited));
  const absl::Duration length = std::max(absl::Seconds(2), start / 4);
  if (now >= waiter.joined + start + length) return Barrier::kNone;
  const Device device = waiter.request.device;
  const absl::Time recently = waiter.joined + start - length;
  const int64_t recent =
      allocator_.BytesMadeSince(device, recently) + evictable_bytes_(device, recently);
  // The room is read last, or a buffer that went in between would count as neither.
  const bool may_fit = recent + allocator_.RoomOn(device) >= waiter.request.bytes;
  return may_fit ? Barrier::kUntilDeadline : Barrier::kNone;
}

void MemoryQueue::RunRound(Queue& queue) {
  mutex_.Lock();
  const auto waiters = queue.waiters;
  mutex_.Unlock();
  Barrier barrier = Barrier::kNone;
  for (const auto& [number, waiter] : waiters) {
    const Request& request = waiter->request;
    const bool is_due = MonotonicNow() >= waiter->joined + request.timeout;
    if (barrier == Barrier::kAll) return;
    if (barrier == Barrier::kUntilDeadline && !is_due) continue;
    absl::Status status = request.attempt();
    const Shortage shortage = ShortageOf(status);
    const bool is_freeing = shortage == Shortage::kBeingFreed;
    const absl::Time now = MonotonicNow();
    waiter->freeing_since =
        is_freeing ? std::min(waiter->freeing_since, now) : absl::InfiniteFuture();
    const bool awaits_unmap = is_freeing && now < waiter->freeing_since + unmap_wait_;
    if (shortage != Shortage::kNone && (!is_due || awaits_unmap)) {
      barrier = std::max(barrier, BarrierBehind(*waiter, shortage));
    } else if (Remove(queue, number) != nullptr) {
      waiter->request.attempt = nullptr;
      std::exchange(waiter->request.done, nullptr)(std::move(status));
    }
  }
}

void MemoryQueue::Serve(Queue& queue) {
  // Nothing reports that another program has freed memory, so requests are tried this often anyway.
  constexpr absl::Duration kLongestPause = absl::Milliseconds(20);
  MutexLock lock(&mutex_);
  while (!is_stopping_) {
    if (queue.waiters.empty()) {
      changed_.Wait(&mutex_);
      continue;
    }
    const Trace trace("wait for memory");
    const uint64_t newest = last_number_;
    const uint64_t retries = retries_;
    const size_t count = queue.waiters.size();
    const absl::Time start = MonotonicNow();
    mutex_.Unlock();
    RunRound(queue);
    mutex_.Lock();
    // Busy clients free memory all the time, so rounds that serve nobody take a tenth of a core.
    const absl::Time end = MonotonicNow();
    const absl::Duration shortest = queue.waiters.size() < count
                                        ? absl::ZeroDuration()
                                        : std::min(10 * (end - start), kLongestPause);
    while (!is_stopping_ && last_number_ == newest && !queue.waiters.empty()) {
      const absl::Time next = end + (retries_ != retries ? shortest : kLongestPause);
      if (MonotonicNow() >= next) break;
      changed_.WaitWithDeadline(&mutex_, next);
    }
  }
}

}  // namespace bufsrv::server
