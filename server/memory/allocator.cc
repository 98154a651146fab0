#include "server/memory/allocator.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "common/util/trace.h"

namespace bufsrv::server {

std::unique_ptr<MemorySource> OpenMemory(Device device, MemoryKind kind) {
  if (kind == MemoryKind::kHost) return HostMemory();
  return kind == MemoryKind::kIpc ? IpcMemory(device.index()) : VmmMemory(device.index());
}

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

absl::StatusOr<MemoryKind> Allocator::KindFor(Device device, const Traits& traits) const {
  if (!device.is_gpu()) return MemoryKind::kHost;
  const MemoryKind kind =
      traits.kind.value_or(traits.durable ? MemoryKind::kVmm : options_.gpu_memory);
  if (kind == MemoryKind::kVmm || (kind == MemoryKind::kIpc && !traits.durable)) return kind;
  return Invalid(traits.durable ? "a durable buffer on a GPU needs VMM memory"
                                : "a buffer on a GPU needs IPC or VMM memory");
}

Allocator::DeviceMemory* Allocator::FindDevice(Device device) {
  MutexLock lock(&mutex_);
  const auto found = devices_.find(device.index());
  return found != devices_.end() ? &found->second : nullptr;
}

Allocator::DeviceMemory& Allocator::OpenDevice(Device device) {
  if (DeviceMemory* const known = FindDevice(device)) return *known;
  std::map<MemoryKind, std::unique_ptr<MemorySource>> sources;
  for (const MemoryKind kind : {MemoryKind::kHost, MemoryKind::kIpc, MemoryKind::kVmm}) {
    const bool is_on_gpu = kind != MemoryKind::kHost;
    if (is_on_gpu == device.is_gpu()) sources[kind] = options_.open_source(device, kind);
  }
  const int64_t total = sources.begin()->second->TotalBytes();
  // A memfd of any size succeeds and the OOM killer comes later, so the host needs a margin.
  const int64_t limit =
      options_.limit.For(device, total).value_or(device.is_gpu() ? total : total / 2);
  DeviceMemory memory = {std::move(sources),
                         Pool(limit / 128),
                         {.limit_bytes = limit},
                         options_.client_limit.For(device, total)};
  MutexLock lock(&mutex_);
  return devices_.try_emplace(device.index(), std::move(memory)).first->second;
}

absl::StatusOr<std::shared_ptr<Block>> Allocator::Allocate(Device device, const Layout& layout,
                                                           Patience patience, Traits traits) {
  ASSIGN_OR_RETURN(const MemoryKind kind, KindFor(device, traits));
  DeviceMemory* const memory = patience.at_once ? FindDevice(device) : &OpenDevice(device);
  if (memory == nullptr) return WouldWait();
  const int64_t size = RoundUpToAlignment(layout.nbytes());
  MutexLock lock(&mutex_);
  Extent extent;
  if (size > 0) {
    RETURN_IF_ERROR(Charge(*memory, traits.maker, size, patience));
    absl::StatusOr<Extent> taken = Take(*memory, {size, kind, traits.durable}, patience);
    if (!taken.ok()) Refund(*memory, traits.maker, size);
    ASSIGN_OR_RETURN(extent, std::move(taken));
  }
  return Track(*memory, new Block{counter_.Next(), device, layout, extent, traits});
}

bool Allocator::has_used_a_gpu() {
  MutexLock lock(&mutex_);
  return devices_.size() > devices_.count(Device::Cpu().index());
}

std::shared_ptr<Block> Allocator::Adopt(uint64_t id, Device device, const Layout& layout,
                                        std::unique_ptr<Allocation> allocation) {
  DeviceMemory& memory = OpenDevice(device);
  MutexLock lock(&mutex_);
  Extent extent;
  if (allocation != nullptr) {
    memory.usage.reserved_bytes += allocation->size;
    extent = memory.pool.Add(std::move(allocation), RoundUpToAlignment(layout.nbytes()));
  }
  return Track(memory, new Block{id, device, layout, extent, {.durable = true}});
}

std::shared_ptr<Block> Allocator::Track(DeviceMemory& memory, Block* block) {
  ++memory.usage.buffers;
  memory.usage.used_bytes += block->extent.size;
  std::shared_ptr<Block> shared(block, [this](const Block* gone) {
    Return(*gone);
    delete gone;
  });
  blocks_[block->id] = shared;
  return shared;
}

absl::Status Allocator::Charge(DeviceMemory& memory, uint64_t maker, int64_t size,
                               Patience& patience) {
  if (maker == 0 || !memory.client_limit) return absl::OkStatus();
  const int64_t limit = *memory.client_limit;
  const auto made = [&] { return memory.made_by.contains(maker) ? memory.made_by[maker] : 0; };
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
  memory.made_by[maker] += size;
  return absl::OkStatus();
}

void Allocator::Refund(DeviceMemory& memory, uint64_t maker, int64_t size) {
  const auto found = memory.made_by.find(maker);
  if (found == memory.made_by.end()) return;
  found->second -= size;
  if (found->second == 0) memory.made_by.erase(found);
}

void Allocator::AwaitRoom(absl::Time deadline) {
  const Trace trace("wait for memory");
  // Nothing tells us when another program frees memory, or when the caller gives up.
  room_changed_.WaitWithDeadline(&mutex_, std::min(deadline, absl::Now() + absl::Milliseconds(50)));
}

absl::StatusOr<Extent> Allocator::TryTake(DeviceMemory& memory, Need need,
                                          const Patience& patience) {
  const auto pooled = need.single_use ? std::nullopt : memory.pool.Take(need.size, need.kind);
  if (pooled) return *pooled;
  if (patience.at_once) return WouldWait();
  const int64_t bytes = Pool::AllocationSizeFor(need.size);
  if (memory.usage.reserved_bytes + bytes > memory.usage.limit_bytes) {
    return absl::ResourceExhaustedError("that would pass the limit (see --memory-limit)");
  }
  memory.usage.reserved_bytes += bytes;
  mutex_.Unlock();
  absl::StatusOr<std::unique_ptr<Region>> region = memory.sources.at(need.kind)->Allocate(bytes);
  mutex_.Lock();
  if (!region.ok()) {
    memory.usage.reserved_bytes -= bytes;
    return region.status();
  }
  auto allocation = std::make_unique<Allocation>(
      Allocation{counter_.Next(), bytes, *std::move(region), need.kind, need.single_use});
  const Extent extent = memory.pool.Add(std::move(allocation), need.size);
  Schedule(memory);
  return extent;
}

absl::StatusOr<Extent> Allocator::Take(DeviceMemory& memory, Need need, const Patience& patience) {
  const bool could_fit = Pool::AllocationSizeFor(need.size) <= memory.usage.limit_bytes;
  const absl::Time start = absl::Now();
  absl::StatusOr<Extent> extent = TryTake(memory, need, patience);
  while (absl::IsResourceExhausted(extent.status()) && could_fit && !patience.cancelled()) {
    const bool more_is_coming =
        memory.leaving > 0 || memory.pool.OldestIdle() != absl::InfiniteFuture();
    const absl::Time deadline =
        start +
        std::max(patience.timeout, more_is_coming ? options_.unmap_wait : absl::ZeroDuration());
    if (absl::Now() >= deadline) break;
    if (more_is_coming) {
      memory.pressed = true;
      janitor_needed_.Signal();
    }
    AwaitRoom(deadline);
    extent = TryTake(memory, need, patience);
  }
  if (!absl::IsResourceExhausted(extent.status())) return extent;

  const Usage usage = memory.usage;
  const bool stuck = memory.leaving > 0;
  mutex_.Unlock();
  const int64_t free =
      std::min(usage.limit_bytes - usage.reserved_bytes, memory.sources.at(need.kind)->FreeBytes());
  mutex_.Lock();
  const bool waited = could_fit && patience.timeout > absl::ZeroDuration();
  return absl::Status(
      waited ? absl::StatusCode::kDeadlineExceeded : absl::StatusCode::kResourceExhausted,
      absl::StrCat("no room for ", FormatBytes(need.size),
                   waited ? " after " + absl::FormatDuration(patience.timeout) : "", ": ",
                   extent.status().message(), ". ", FormatBytes(free), " is free, ",
                   FormatBytes(usage.used_bytes), " is in use, ", FormatBytes(usage.retired_bytes),
                   " is retired, and the limit is ", FormatBytes(usage.limit_bytes),
                   stuck ? ". A paused or busy client has yet to unmap some idle memory" : ""));
}

void Allocator::Return(const Block& block) {
  MutexLock lock(&mutex_);
  blocks_.erase(block.id);
  DeviceMemory& memory = devices_.at(block.device.index());
  --memory.usage.buffers;
  if (block.extent.allocation == nullptr) return;
  memory.usage.used_bytes -= block.extent.size;
  if (block.retire) memory.usage.retired_bytes += block.extent.size;
  memory.pool.Return(block.extent, block.retire, absl::Now());
  Schedule(memory);
  Refund(memory, block.traits.maker, block.extent.size);
  room_changed_.SignalAll();
}

std::shared_ptr<Block> Allocator::Find(uint64_t id) {
  MutexLock lock(&mutex_);
  const auto found = blocks_.find(id);
  return found != blocks_.end() ? found->second.lock() : nullptr;
}

Usage Allocator::UsageOf(Device device) {
  const DeviceMemory& memory = OpenDevice(device);
  MutexLock lock(&mutex_);
  return memory.usage;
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
  for (auto& [index, memory] : devices_) memory.pool.ForgetSession(session);
  for (auto& [id, leaving] : leaving_) leaving.allocation->mapped_by.erase(session);
  janitor_needed_.Signal();
}

void Allocator::Schedule(const DeviceMemory& memory) {
  if (memory.pool.OldestIdle() + options_.pool_ttl < janitor_wakes_) janitor_needed_.Signal();
}

bool Allocator::Sweep() {
  const absl::Time expiry = absl::Now() - options_.pool_ttl;
  for (auto& [index, memory] : devices_) {
    for (auto& allocation :
         memory.pool.RemoveIdleSince(memory.pressed ? absl::InfiniteFuture() : expiry)) {
      ++memory.leaving;
      const uint64_t id = allocation->id;
      leaving_.emplace(id, Leaving{&memory, std::move(allocation)});
    }
  }
  std::vector<std::tuple<uint64_t, uint64_t, bool>> notices;
  std::vector<Leaving> unmapped;
  for (auto next = leaving_.begin(); next != leaving_.end();) {
    const auto current = next++;
    auto& [id, leaving] = *current;
    const bool urgent = leaving.memory->pressed;
    if (leaving.allocation->mapped_by.empty()) {
      unmapped.push_back(std::move(leaving));
      leaving_.erase(current);
    } else if (!leaving.told_urgently || (urgent && !*leaving.told_urgently)) {
      leaving.told_urgently = urgent;
      for (const uint64_t session : leaving.allocation->mapped_by) {
        notices.emplace_back(session, id, urgent);
      }
    }
  }
  for (auto& [index, memory] : devices_) memory.pressed = false;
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
    leaving.memory->usage.reserved_bytes -= leaving.allocation->size;
    leaving.memory->usage.retired_bytes -= leaving.allocation->retired_bytes;
    --leaving.memory->leaving;
    room_changed_.SignalAll();
  }
  return true;
}

void Allocator::RunJanitor() {
  MutexLock lock(&mutex_);
  while (!stopping_) {
    if (Sweep()) continue;
    janitor_wakes_ = absl::InfiniteFuture();
    for (const auto& [index, memory] : devices_) {
      janitor_wakes_ = std::min(janitor_wakes_, memory.pool.OldestIdle() + options_.pool_ttl);
    }
    janitor_needed_.WaitWithDeadline(&mutex_, janitor_wakes_);
  }
}

}  // namespace bufsrv::server
