#include "server/memory/allocator.h"

#include <algorithm>

#include "common/util/clock.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "common/util/trace.h"

namespace bufsrv::server {

std::unique_ptr<MemorySource> OpenMemory(Device device, MemoryKind kind) {
  if (kind == MemoryKind::kHost) return HostMemory();
  return kind == MemoryKind::kIpc ? IpcMemory(device.index()) : VmmMemory(device.index());
}

int64_t LimitFor(const Quota& quota, Device device, int64_t total_bytes) {
  // A memfd of any size succeeds and the OOM killer comes later, so the host needs a margin.
  return quota.For(device, total_bytes).value_or(device.is_gpu() ? total_bytes : total_bytes / 2);
}

Allocator::Allocator(Options options, Counter& counter, MakeRoom make_room)
    : options_(std::move(options)),
      counter_(counter),
      make_room_(std::move(make_room)),
      janitor_([this] { RunJanitor(); }) {}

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
  const bool needs_vmm = traits.is_single_use();
  const MemoryKind kind = traits.kind.value_or(needs_vmm ? MemoryKind::kVmm : options_.gpu_memory);
  if (kind == MemoryKind::kVmm || (kind == MemoryKind::kIpc && !needs_vmm)) return kind;
  return Invalid(needs_vmm ? "a read-only or durable buffer on a GPU needs VMM memory"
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
  const int64_t limit = LimitFor(options_.limit, device, total);
  DeviceMemory memory = {std::move(sources),
                         Pool(limit / 128),
                         {.limit_bytes = limit},
                         options_.client_limit.For(device, total)};
  MutexLock lock(&mutex_);
  return devices_.try_emplace(device.index(), std::move(memory)).first->second;
}

absl::StatusOr<std::shared_ptr<Block>> Allocator::Allocate(Device device, const Layout& layout,
                                                           Patience patience, Traits traits,
                                                           std::optional<uint64_t> id) {
  if (traits.evictable && !traits.readonly) return Invalid("an evictable buffer must be read-only");
  ASSIGN_OR_RETURN(const MemoryKind kind, KindFor(device, traits));
  DeviceMemory* const memory = patience.at_once ? FindDevice(device) : &OpenDevice(device);
  if (memory == nullptr) return WouldWait();
  const int64_t size = RoundUpToAlignment(layout.nbytes());
  const Need need = {device,
                     size,
                     kind,
                     traits.is_single_use(),
                     patience.at_once,
                     patience.timeout,
                     patience.first_asked.value_or(MonotonicNow())};
  const auto place = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> absl::StatusOr<Extent> {
    if (size == 0) return Extent();
    RETURN_IF_ERROR(Charge(*memory, traits.maker, need));
    absl::StatusOr<Extent> taken = Take(*memory, need);
    if (!taken.ok()) Refund(*memory, traits.maker, size);
    return taken;
  };
  MutexLock lock(&mutex_);
  absl::StatusOr<Extent> extent = place();
  while (absl::IsAborted(extent.status()) && !patience.at_once && !patience.first_asked) {
    const Trace trace("wait for memory");
    // Nothing tells us when another program frees memory.
    room_changed_.WaitWithTimeout(&mutex_, absl::Milliseconds(20));
    extent = place();
  }
  RETURN_IF_ERROR(extent.status());
  return Track(*memory, new Block{id ? *id : counter_.Next(), device, layout, *extent, traits});
}

int64_t Allocator::RoomOn(Device device) {
  const DeviceMemory& memory = OpenDevice(device);
  const int64_t free = memory.sources.begin()->second->FreeBytes();
  MutexLock lock(&mutex_);
  return std::min(memory.usage.limit_bytes - memory.usage.reserved_bytes, free) +
         memory.freeable_bytes();
}

void Allocator::AwaitFreed(uint64_t allocation) {
  const absl::Time deadline = MonotonicNow() + options_.unmap_wait;
  MutexLock lock(&mutex_);
  while (unfreed_.contains(allocation) && MonotonicNow() < deadline) {
    room_changed_.WaitWithDeadline(&mutex_, deadline);
  }
}

uint64_t Allocator::AwaitRoom(uint64_t seen, absl::Duration limit) {
  const Trace trace("wait for memory");
  MutexLock lock(&mutex_);
  if (room_changes_ == seen) room_changed_.WaitWithTimeout(&mutex_, limit);
  return room_changes_;
}

void Allocator::NoteRoom() {
  ++room_changes_;
  room_changed_.SignalAll();
}

bool Allocator::has_used_a_gpu() {
  MutexLock lock(&mutex_);
  return devices_.size() > devices_.count(Device::Cpu().index());
}

std::shared_ptr<Block> Allocator::Adopt(uint64_t id, Device device, const Layout& layout,
                                        std::unique_ptr<Allocation> allocation, Traits traits) {
  DeviceMemory& memory = OpenDevice(device);
  MutexLock lock(&mutex_);
  Extent extent;
  if (allocation != nullptr) {
    memory.usage.reserved_bytes += allocation->size;
    unfreed_.insert(allocation->id);
    extent = memory.pool.Add(std::move(allocation), RoundUpToAlignment(layout.nbytes()));
  }
  return Track(memory, new Block{id, device, layout, extent, traits});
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

absl::Status Allocator::Charge(DeviceMemory& memory, uint64_t maker, const Need& need) {
  if (maker == 0 || !memory.client_limit) return absl::OkStatus();
  const int64_t limit = *memory.client_limit;
  const int64_t made = memory.made_by.contains(maker) ? memory.made_by[maker] : 0;
  if (made + need.size <= limit) {
    memory.made_by[maker] += need.size;
    return absl::OkStatus();
  }
  const bool waits = need.size <= limit && need.timeout > absl::ZeroDuration();
  if (waits && MonotonicNow() < need.since + need.timeout) return WouldWait();
  return {waits ? absl::StatusCode::kDeadlineExceeded : absl::StatusCode::kResourceExhausted,
          absl::StrCat("no room for ", FormatBytes(need.size),
                       ": the live buffers that this client has made have ", FormatBytes(made),
                       ", and its limit is ", FormatBytes(limit), " (see --client-limit)")};
}

void Allocator::Refund(DeviceMemory& memory, uint64_t maker, int64_t size) {
  const auto found = memory.made_by.find(maker);
  if (found == memory.made_by.end()) return;
  found->second -= size;
  if (found->second == 0) memory.made_by.erase(found);
}

absl::StatusOr<Extent> Allocator::TakeNew(DeviceMemory& memory, const Need& need,
                                          int64_t& missing) {
  const int64_t bytes = Pool::AllocationSizeFor(need.size);
  missing = memory.usage.reserved_bytes + bytes - memory.usage.limit_bytes;
  if (missing > 0) {
    return absl::ResourceExhaustedError("that would pass the limit (see --memory-limit)");
  }
  memory.usage.reserved_bytes += bytes;
  MemorySource& source = *memory.sources.at(need.kind);
  mutex_.Unlock();
  absl::StatusOr<std::unique_ptr<Region>> region = source.Allocate(bytes);
  if (!region.ok()) missing = std::max<int64_t>(bytes - source.FreeBytes(), 1);
  mutex_.Lock();
  if (!region.ok()) {
    memory.usage.reserved_bytes -= bytes;
    return region.status();
  }
  auto allocation = std::make_unique<Allocation>(
      Allocation{counter_.Next(), bytes, *std::move(region), need.kind, need.single_use});
  unfreed_.insert(allocation->id);
  const Extent extent = memory.pool.Add(std::move(allocation), need.size);
  Schedule(memory);
  return extent;
}

absl::StatusOr<Extent> Allocator::TakeNewOrEvict(DeviceMemory& memory, const Need& need,
                                                 int64_t& missing) {
  for (;;) {
    const uint64_t frees = memory.frees;
    absl::StatusOr<Extent> extent = TakeNew(memory, need, missing);
    if (!absl::IsResourceExhausted(extent.status()) || !need.device.is_gpu()) return extent;
    if (memory.frees != frees) continue;  // The driver may have refused just before.
    const int64_t wanted = missing - memory.freeable_bytes();
    if (wanted <= 0) return extent;
    mutex_.Unlock();
    const bool has_changed = make_room_(need.device, wanted);
    mutex_.Lock();
    if (has_changed) memory.made_room = MonotonicNow();
    if (!has_changed && memory.frees == frees) return extent;
  }
}

void Allocator::Press(DeviceMemory& memory, int64_t missing) {
  // A client that has not unmapped by now is paused, or its kernels are long.
  const absl::Time overdue = MonotonicNow() - absl::Milliseconds(200);
  int64_t coming = memory.freeable_bytes();
  for (const auto& [id, leaving] : leaving_) {
    if (leaving.memory == &memory && leaving.told_urgently < overdue) {
      coming -= leaving.allocation->size;
    }
  }
  memory.pressed = true;
  memory.empties |= coming >= missing;
  janitor_needed_.Signal();
}

absl::StatusOr<Extent> Allocator::Take(DeviceMemory& memory, const Need& need) {
  const auto pooled = need.single_use ? std::nullopt : memory.pool.Take(need.size, need.kind);
  if (pooled) return *pooled;
  if (need.at_once) return WouldWait();
  int64_t missing = 0;
  absl::StatusOr<Extent> extent = TakeNewOrEvict(memory, need, missing);
  if (!absl::IsResourceExhausted(extent.status())) return extent;
  const auto spared =
      need.single_use ? std::nullopt : memory.pool.TakeAsLastResort(need.size, need.kind);
  if (spared) return *spared;

  const bool could_fit = Pool::AllocationSizeFor(need.size) <= memory.usage.limit_bytes;
  const bool can_be_freed = memory.freeable_bytes() >= missing;
  const absl::Time unmapped_by = std::max(need.since, memory.made_room) + options_.unmap_wait;
  const absl::Time now = MonotonicNow();
  if (could_fit && (now < need.since + need.timeout || (can_be_freed && now < unmapped_by))) {
    if (can_be_freed) Press(memory, missing);
    return WouldWait();
  }

  const Usage usage = memory.usage;
  const bool stuck = memory.leaving_bytes > 0;
  mutex_.Unlock();
  const int64_t free =
      std::min(usage.limit_bytes - usage.reserved_bytes, memory.sources.at(need.kind)->FreeBytes());
  mutex_.Lock();
  const bool waited = could_fit && need.timeout > absl::ZeroDuration();
  return absl::Status(
      waited ? absl::StatusCode::kDeadlineExceeded : absl::StatusCode::kResourceExhausted,
      absl::StrCat("no room for ", FormatBytes(need.size),
                   waited ? " after " + absl::FormatDuration(need.timeout) : "", ": ",
                   extent.status().message(), ". ", FormatBytes(free), " is free, ",
                   FormatBytes(usage.used_bytes), " is in use, ", FormatBytes(usage.retired_bytes),
                   " is retired, and the limit is ", FormatBytes(usage.limit_bytes),
                   stuck ? ". A paused or busy client has yet to unmap some idle memory" : ""));
}

void Allocator::Return(const Block& block) {
  MutexLock lock(&mutex_);
  // A buffer that has come back from the host may have the id by now.
  if (const auto found = blocks_.find(block.id);
      found != blocks_.end() && found->second.expired()) {
    blocks_.erase(found);
  }
  DeviceMemory& memory = devices_.at(block.device.index());
  --memory.usage.buffers;
  if (block.extent.allocation == nullptr) return;
  memory.usage.used_bytes -= block.extent.size;
  memory.usage.retired_bytes -= block.extent.allocation->retired_bytes;
  memory.pool.Return(block.extent, block.retire, MonotonicNow());
  memory.usage.retired_bytes += block.extent.allocation->retired_bytes;
  Schedule(memory);
  Refund(memory, block.traits.maker, block.extent.size);
  NoteRoom();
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

bool Allocator::has_freed_all() {
  MutexLock lock(&mutex_);
  return unfreed_.empty();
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

void Allocator::NoteKept(uint64_t allocation, uint64_t session) {
  MutexLock lock(&mutex_);
  if (const auto found = leaving_.find(allocation); found != leaving_.end()) {
    found->second.kept_by.insert(session);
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
  const absl::Time now = MonotonicNow();
  const absl::Time expiry = now - options_.pool_ttl;
  for (auto& [index, memory] : devices_) {
    for (auto& allocation :
         memory.pool.RemoveIdleSince(memory.empties ? absl::InfiniteFuture() : expiry)) {
      memory.leaving_bytes += allocation->size;
      const uint64_t id = allocation->id;
      leaving_.emplace(id, Leaving{&memory, std::move(allocation)});
    }
  }
  std::vector<std::tuple<uint64_t, uint64_t, bool>> notices;
  std::vector<Leaving> unmapped;
  for (auto next = leaving_.begin(); next != leaving_.end();) {
    const auto current = next++;
    auto& [id, leaving] = *current;
    const auto& mapped_by = leaving.allocation->mapped_by;
    const bool urgent = leaving.memory->pressed;
    const bool was_urgent = leaving.told_urgently != absl::InfiniteFuture();
    const auto keeps = [&](uint64_t session) { return current->second.kept_by.contains(session); };
    if (mapped_by.empty()) {
      unmapped.push_back(std::move(leaving));
      leaving_.erase(current);
    } else if (!leaving.told || (urgent && !was_urgent)) {
      leaving.told = true;
      if (urgent) leaving.told_urgently = now;
      for (const uint64_t session : mapped_by) notices.emplace_back(session, id, urgent);
    } else if (!was_urgent && leaving.allocation->is_reusable() &&
               std::ranges::all_of(mapped_by, keeps)) {
      // However short the time to live, its sessions are asked only once a second.
      leaving.memory->leaving_bytes -= leaving.allocation->size;
      leaving.memory->pool.Restore(std::move(leaving.allocation),
                                   std::max(now, expiry + absl::Seconds(1)));
      leaving_.erase(current);
    }
  }
  for (auto& [index, memory] : devices_) memory.pressed = memory.empties = false;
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
    leaving.memory->leaving_bytes -= leaving.allocation->size;
    ++leaving.memory->frees;
    unfreed_.erase(leaving.allocation->id);
    NoteRoom();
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
