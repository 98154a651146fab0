#include "server/memory/allocator.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "common/util/trace.h"

namespace bufsrv::server {

Allocator::Allocator(Options options, Counter& counter)
    : options_(std::move(options)), counter_(counter), janitor_([this] { RunJanitor(); }) {}

Allocator::~Allocator() {
  {
    MutexLock lock(&mutex_);
    stopping_ = true;
    janitor_needed_.Signal();
  }
  janitor_.join();
}

void Allocator::SetNotify(Notify notify) {
  MutexLock lock(&notify_mutex_);
  notify_ = std::move(notify);
}

Allocator::Shelf& Allocator::ShelfOf(Device device) {
  if (const auto found = shelves_.find(device.index()); found != shelves_.end()) {
    return found->second;
  }
  std::unique_ptr<MemorySource> source = options_.open_source(device);
  const int64_t total = source->TotalBytes();
  // A memfd of any size succeeds and the OOM killer comes later, so the host needs a margin.
  const int64_t limit =
      options_.limit.For(device, total).value_or(device.is_gpu() ? total : total / 2);
  Shelf shelf = {std::move(source),
                 Pool(limit / 128),
                 {.limit_bytes = limit},
                 options_.client_limit.For(device, total)};
  return shelves_.emplace(device.index(), std::move(shelf)).first->second;
}

absl::StatusOr<std::shared_ptr<Block>> Allocator::Allocate(Device device, const Layout& layout,
                                                           Patience patience, Traits traits) {
  const int64_t size = RoundUpToAlignment(layout.nbytes());
  MutexLock lock(&mutex_);
  Extent extent;
  if (size > 0) {
    Shelf& shelf = ShelfOf(device);
    RETURN_IF_ERROR(Charge(shelf, traits.maker, size, patience));
    absl::StatusOr<Extent> taken = Take(shelf, size, traits.durable, patience);
    if (!taken.ok()) Refund(shelf, traits.maker, size);
    ASSIGN_OR_RETURN(extent, std::move(taken));
  }
  return Track(new Block{counter_.Next(), device, layout, extent, traits});
}

std::shared_ptr<Block> Allocator::TakePooled(Device device, const Layout& layout, uint64_t maker) {
  const int64_t size = RoundUpToAlignment(layout.nbytes());
  Patience none;
  MutexLock lock(&mutex_);
  const auto found = shelves_.find(device.index());
  if (size == 0 || found == shelves_.end()) return nullptr;
  Shelf& shelf = found->second;
  if (!Charge(shelf, maker, size, none).ok()) return nullptr;
  const std::optional<Extent> extent = shelf.pool.Take(size);
  if (!extent) return Refund(shelf, maker, size), nullptr;
  return Track(new Block{counter_.Next(), device, layout, *extent, {.maker = maker}});
}

bool Allocator::has_used_a_gpu() {
  MutexLock lock(&mutex_);
  return shelves_.size() > shelves_.count(Device::Cpu().index());
}

std::shared_ptr<Block> Allocator::Adopt(uint64_t id, Device device, const Layout& layout,
                                        Traits traits, std::unique_ptr<Allocation> allocation) {
  MutexLock lock(&mutex_);
  Extent extent;
  if (Shelf& shelf = ShelfOf(device); allocation != nullptr) {
    shelf.usage.reserved_bytes += allocation->size;
    extent = shelf.pool.Add(std::move(allocation), RoundUpToAlignment(layout.nbytes()));
  }
  return Track(new Block{id, device, layout, extent, traits});
}

std::shared_ptr<Block> Allocator::Track(Block* block) {
  Usage& usage = ShelfOf(block->device).usage;
  ++usage.buffers;
  usage.used_bytes += block->extent.size;
  std::shared_ptr<Block> shared(block, [this](const Block* gone) {
    Return(*gone);
    delete gone;
  });
  blocks_[block->id] = shared;
  return shared;
}

absl::Status Allocator::Charge(Shelf& shelf, uint64_t maker, int64_t size, Patience& patience) {
  if (maker == 0 || !shelf.client_limit) return absl::OkStatus();
  const int64_t limit = *shelf.client_limit;
  const auto made = [&] { return shelf.made_by.contains(maker) ? shelf.made_by[maker] : 0; };
  const bool waits = size <= limit && patience.timeout > absl::ZeroDuration();
  for (const absl::Time deadline = absl::Now() + patience.timeout; made() + size > limit;) {
    if (!waits || patience.cancelled() || absl::Now() >= deadline) {
      return {
          waits ? absl::StatusCode::kDeadlineExceeded : absl::StatusCode::kResourceExhausted,
          absl::StrCat("no room for ", FormatBytes(size),
                       ": the live buffers that this client has made have ", FormatBytes(made()),
                       ", and its limit is ", FormatBytes(limit), " (see --client-limit)")};
    }
    AwaitRoom(deadline);
    patience.timeout = std::max(deadline - absl::Now(), absl::Nanoseconds(1));
  }
  shelf.made_by[maker] += size;
  return absl::OkStatus();
}

void Allocator::Refund(Shelf& shelf, uint64_t maker, int64_t size) {
  const auto found = shelf.made_by.find(maker);
  if (found != shelf.made_by.end()) {
    found->second -= size;
    if (found->second == 0) shelf.made_by.erase(found);
  }
  room_changed_.SignalAll();
}

void Allocator::AwaitRoom(absl::Time deadline) {
  const Trace trace("wait for memory");
  // Nothing tells us when another program frees memory, or when the caller gives up.
  room_changed_.WaitWithDeadline(&mutex_, std::min(deadline, absl::Now() + absl::Milliseconds(50)));
}

absl::StatusOr<Extent> Allocator::TryTake(Shelf& shelf, int64_t size, bool durable) {
  if (const auto extent = durable ? std::nullopt : shelf.pool.Take(size)) return *extent;
  const int64_t needed = Pool::AllocationSizeFor(size);
  if (shelf.usage.reserved_bytes + needed > shelf.usage.limit_bytes) {
    return absl::ResourceExhaustedError("that would pass the limit (see --memory-limit)");
  }
  shelf.usage.reserved_bytes += needed;
  mutex_.Unlock();
  absl::StatusOr<std::unique_ptr<Region>> region =
      durable ? shelf.source->AllocateDurable(needed) : shelf.source->Allocate(needed);
  mutex_.Lock();
  if (!region.ok()) {
    shelf.usage.reserved_bytes -= needed;
    return region.status();
  }
  const Extent extent = shelf.pool.Add(std::make_unique<Allocation>(Allocation{
                                           counter_.Next(), needed, *std::move(region), durable}),
                                       size);
  Schedule(shelf);
  return extent;
}

absl::StatusOr<Extent> Allocator::Take(Shelf& shelf, int64_t size, bool durable,
                                       const Patience& patience) {
  const bool could_fit = Pool::AllocationSizeFor(size) <= shelf.usage.limit_bytes;
  const absl::Time start = absl::Now();
  absl::StatusOr<Extent> extent = TryTake(shelf, size, durable);
  while (absl::IsResourceExhausted(extent.status()) && could_fit && !patience.cancelled()) {
    const bool more_is_coming =
        shelf.leaving > 0 || shelf.pool.OldestIdle() != absl::InfiniteFuture();
    const absl::Time deadline =
        start +
        std::max(patience.timeout, more_is_coming ? options_.unmap_wait : absl::ZeroDuration());
    if (absl::Now() >= deadline) break;
    if (more_is_coming) {
      shelf.pressed = true;
      janitor_needed_.Signal();
    }
    AwaitRoom(deadline);
    extent = TryTake(shelf, size, durable);
  }
  if (!absl::IsResourceExhausted(extent.status())) return extent;

  const Usage usage = shelf.usage;
  const bool stuck = shelf.leaving > 0;
  mutex_.Unlock();
  const int64_t free =
      std::min(usage.limit_bytes - usage.reserved_bytes, shelf.source->FreeBytes());
  mutex_.Lock();
  const bool waited = could_fit && patience.timeout > absl::ZeroDuration();
  return absl::Status(
      waited ? absl::StatusCode::kDeadlineExceeded : absl::StatusCode::kResourceExhausted,
      absl::StrCat("no room for ", FormatBytes(size),
                   waited ? " after " + absl::FormatDuration(patience.timeout) : "", ": ",
                   extent.status().message(), ". ", FormatBytes(free), " is free, ",
                   FormatBytes(usage.used_bytes), " is in use, ", FormatBytes(usage.retired_bytes),
                   " is retired, and the limit is ", FormatBytes(usage.limit_bytes),
                   stuck ? ". A paused or busy client has yet to unmap some idle memory" : ""));
}

void Allocator::Return(const Block& block) {
  MutexLock lock(&mutex_);
  blocks_.erase(block.id);
  Shelf& shelf = ShelfOf(block.device);
  --shelf.usage.buffers;
  if (block.extent.allocation == nullptr) return;
  shelf.usage.used_bytes -= block.extent.size;
  if (block.retire) shelf.usage.retired_bytes += block.extent.size;
  shelf.pool.Return(block.extent, block.retire, absl::Now());
  Schedule(shelf);
  Refund(shelf, block.traits.maker, block.extent.size);
}

std::shared_ptr<Block> Allocator::Find(uint64_t id) {
  MutexLock lock(&mutex_);
  const auto found = blocks_.find(id);
  return found != blocks_.end() ? found->second.lock() : nullptr;
}

Usage Allocator::UsageOf(Device device) {
  MutexLock lock(&mutex_);
  return ShelfOf(device).usage;
}

bool Allocator::empty() {
  MutexLock lock(&mutex_);
  return blocks_.empty();
}

void Allocator::NoteMapped(const Block& block, uint64_t session) {
  MutexLock lock(&mutex_);
  if (block.extent.allocation != nullptr) block.extent.allocation->mapped_by.insert(session);
}

void Allocator::NoteUnmapped(uint64_t allocation, uint64_t session) {
  MutexLock lock(&mutex_);
  if (const auto found = leaving_.find(allocation); found != leaving_.end()) {
    found->second.allocation->mapped_by.erase(session);
    janitor_needed_.Signal();
  }
}

void Allocator::ForgetSession(uint64_t session) {
  MutexLock lock(&mutex_);
  for (auto& [index, shelf] : shelves_) shelf.pool.ForgetSession(session);
  for (auto& [id, leaving] : leaving_) leaving.allocation->mapped_by.erase(session);
  janitor_needed_.Signal();
}

void Allocator::Schedule(const Shelf& shelf) {
  if (shelf.pool.OldestIdle() + options_.pool_ttl < janitor_wakes_) janitor_needed_.Signal();
}

bool Allocator::Sweep() {
  const absl::Time expiry = absl::Now() - options_.pool_ttl;
  for (auto& [index, shelf] : shelves_) {
    for (auto& allocation :
         shelf.pool.RemoveIdleSince(shelf.pressed ? absl::InfiniteFuture() : expiry)) {
      ++shelf.leaving;
      const uint64_t id = allocation->id;
      leaving_.emplace(id, Leaving{&shelf, std::move(allocation)});
    }
  }
  std::vector<std::tuple<uint64_t, uint64_t, bool>> notices;
  std::vector<Leaving> unmapped;
  for (auto next = leaving_.begin(); next != leaving_.end();) {
    const auto current = next++;
    auto& [id, leaving] = *current;
    const bool urgent = leaving.shelf->pressed;
    if (leaving.allocation->mapped_by.empty()) {
      unmapped.push_back(std::move(leaving));
      leaving_.erase(current);
    } else if (leaving.told_urgently < urgent) {
      leaving.told_urgently = urgent;
      for (const uint64_t session : leaving.allocation->mapped_by) {
        notices.emplace_back(session, id, urgent);
      }
    }
  }
  for (auto& [index, shelf] : shelves_) shelf.pressed = false;
  if (notices.empty() && unmapped.empty()) return false;

  mutex_.Unlock();
  {
    MutexLock lock(&notify_mutex_);
    for (const auto& notice : notices) {
      if (notify_) std::apply(notify_, notice);
    }
  }
  for (const Leaving& leaving : unmapped) leaving.allocation->region.reset();
  mutex_.Lock();
  for (const Leaving& leaving : unmapped) {
    leaving.shelf->usage.reserved_bytes -= leaving.allocation->size;
    leaving.shelf->usage.retired_bytes -= leaving.allocation->retired_bytes;
    --leaving.shelf->leaving;
    room_changed_.SignalAll();
  }
  return true;
}

void Allocator::RunJanitor() {
  MutexLock lock(&mutex_);
  while (!stopping_) {
    if (Sweep()) continue;
    janitor_wakes_ = absl::InfiniteFuture();
    for (const auto& [index, shelf] : shelves_) {
      janitor_wakes_ = std::min(janitor_wakes_, shelf.pool.OldestIdle() + options_.pool_ttl);
    }
    janitor_needed_.WaitWithDeadline(&mutex_, janitor_wakes_);
  }
}

}  // namespace bufsrv::server
