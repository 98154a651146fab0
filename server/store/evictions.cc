#include "server/store/evictions.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/util/status.h"
#include "common/util/trace.h"
#include "kernels/copy.h"

namespace bufsrv::server {
namespace {

int64_t FootprintOf(const Block& block) { return Pool::AllocationSizeFor(block.layout.nbytes()); }

Residence& ResidenceOf(const EntryPtr& entry) { return *entry->view.block->residence; }

// Leaves one entry for each buffer.
std::vector<EntryPtr> OneForEach(std::vector<EntryPtr> entries, Device device, bool evicted) {
  absl::flat_hash_set<uint64_t> seen;
  std::erase_if(entries, [&](const EntryPtr& entry) {
    const Block& block = *entry->view.block;
    return block.device != device || block.residence->is_evicted() != evicted ||
           !seen.insert(block.id).second;
  });
  return entries;
}

}  // namespace

absl::Status CopyBlockByDma(const Block& from, const Block& to) {
  const auto [host, gpu] = to.device.is_gpu() ? std::pair(&from, &to) : std::pair(&to, &from);
  const auto pin = [region = host->extent.allocation->region.get(), index = gpu->device.index()] {
    region->Pin(index, Region::PinLimit::kNone);
  };
  RETURN_IF_ERROR(gpu->extent.allocation->region->EnsureMapped());
  // Pinning new memory would take its pages on one thread, where the copy uses many.
  if (host == &from) pin();
  RETURN_IF_ERROR(kernels::Copy({from.data(), from.layout, from.device},
                                {to.data(), to.layout, to.device}, {}));
  pin();
  return absl::OkStatus();
}

std::shared_ptr<Block> Evictions::Track(uint64_t id, Device device, const Block& like,
                                        Traits traits) {
  traits.maker = 0;
  std::shared_ptr<Block> stand_in(
      new Block{id, device, like.layout, {}, traits, std::make_unique<Residence>()});
  if (Block::Table table = like.table()) stand_in->SetTable(std::move(table));
  stand_ins_.Set(id, stand_in);
  return stand_in;
}

std::shared_ptr<Block> Evictions::StandInFor(std::shared_ptr<Block> block) {
  if (!block->traits.evictable || !block->device.is_gpu() || block->extent.allocation == nullptr) {
    return block;
  }
  block->last_used = counter_.Next();
  MutexLock lock(&mutex_);
  if (std::shared_ptr<Block> known = stand_ins_.Find(block->id)) return known;
  std::shared_ptr<Block> stand_in = Track(block->id, block->device, *block, block->traits);
  stand_in->residence->SetOnGpu(std::move(block));
  return stand_in;
}

std::shared_ptr<Block> Evictions::Adopt(uint64_t id, Device device, Traits traits,
                                        std::shared_ptr<Block> host_copy) {
  MutexLock lock(&mutex_);
  std::shared_ptr<Block> stand_in = Track(id, device, *host_copy, traits);
  stand_in->residence->SetHostCopy(std::move(host_copy));
  return stand_in;
}

std::shared_ptr<Block> Evictions::Find(uint64_t id) {
  MutexLock lock(&mutex_);
  return stand_ins_.Find(id);
}

std::vector<EntryPtr> Evictions::ResidentOn(Device device) {
  return OneForEach(catalog_.Evictable(), device, /*evicted=*/false);
}

int64_t Evictions::EvictionsFrom(Device device) {
  MutexLock lock(&mutex_);
  return totals_[device.index()].evictions;
}

std::string Evictions::DescribeUse(const Entry& entry) {
  const std::vector<int> pids = holds_.PidsHolding(*entry.view.block);
  return absl::StrCat(Quote(entry.name), " is held by ",
                      pids.empty() ? "a conversion, or a reference that has yet to be opened"
                                   : "pid " + absl::StrJoin(pids, ", pid "));
}

absl::Status Evictions::MakeHostCopy(const Block& stand_in) {
  Residence& residence = *stand_in.residence;
  ASSIGN_OR_RETURN(
      std::shared_ptr<Block> copy,
      Annotate("its copy in host memory",
               queue_.AllocateAndWait({Device::Cpu(), stand_in.layout, {.readonly = true}})));
  RETURN_IF_ERROR(copy_block_(*residence.on_gpu(), *copy));
  residence.SetHostCopy(std::move(copy));
  // Until the keeper has the copy instead, its descriptor keeps the GPU's memory.
  absl::Status recorded = catalog_.RecordAgain(stand_in);
  if (!recorded.ok()) residence.SetHostCopy(nullptr);
  return recorded;
}

absl::StatusOr<uint64_t> Evictions::MoveOut(const Entry& entry) {
  const Trace trace("evict");
  const Block& stand_in = *entry.view.block;
  Residence& residence = *stand_in.residence;
  if (!residence.is_in_use() && residence.host_copy() == nullptr) {
    RETURN_IF_ERROR(Annotate(Quote(entry.name), MakeHostCopy(stand_in)));
  }
  const std::shared_ptr<Block> left = residence.TakeFromGpu();
  if (left == nullptr) return Invalid(DescribeUse(entry), "; drop it there, or call sleep()");
  MutexLock lock(&mutex_);
  ++totals_[stand_in.device.index()].evictions;
  return left->extent.allocation->id;
}

absl::Status Evictions::Evict(const Entry& entry) {
  const Block& block = *entry.view.block;
  if (!block.traits.evictable) {
    return Invalid(Quote(entry.name), " is not evictable; make it with readonly and evictable");
  }
  // One that is on the host, or has no bytes, has nowhere to go.
  if (block.residence == nullptr) {
    return holds_.PidsHolding(block).empty() ? absl::OkStatus() : Invalid(DescribeUse(entry));
  }
  uint64_t allocation = 0;
  {
    MutexLock lock(&eviction_mutex_);
    if (block.residence->is_evicted()) return absl::OkStatus();
    ASSIGN_OR_RETURN(allocation, MoveOut(entry));
  }
  const auto check_freed = [&] {
    return allocator_.IsFreed(allocation) ? absl::OkStatus() : NoRoom(Shortage::kBeingFreed, "");
  };
  // The eviction stands even if a paused client has yet to unmap the memory.
  Await<absl::Status>([&](const auto& done) {
    queue_.Enqueue({block.device, /*bytes=*/0, absl::ZeroDuration(), check_freed, done}, {});
  }).IgnoreError();
  return absl::OkStatus();
}

bool Evictions::MakeRoom(Device device, int64_t bytes) {
  if (ResidentOn(device).empty()) return false;
  const int64_t evictions = EvictionsFrom(device);
  MutexLock lock(&eviction_mutex_);
  // The eviction before this one may have made the room.
  if (EvictionsFrom(device) != evictions) return true;
  std::map<uint64_t, EntryPtr> unused;  // by last use
  for (EntryPtr& entry : ResidentOn(device)) {
    if (ResidenceOf(entry).is_in_use()) continue;
    const uint64_t last_used = ResidenceOf(entry).on_gpu()->last_used;
    unused.emplace(last_used, std::move(entry));
  }
  std::vector<EntryPtr> chosen;
  int64_t host_room = allocator_.RoomOn(Device::Cpu());
  for (const auto& [last_used, entry] : unused) {
    const int64_t size = FootprintOf(*entry->view.block);
    const int64_t on_host = ResidenceOf(entry).host_copy() == nullptr ? size : 0;
    if (bytes <= 0 || (on_host > 0 && on_host > host_room)) continue;
    host_room -= on_host;
    bytes -= size;
    chosen.push_back(entry);
  }
  if (bytes > 0) return false;
  bool has_changed = false;
  for (const EntryPtr& entry : chosen) {
    const absl::Status status = MoveOut(*entry).status();
    has_changed |= status.ok() || absl::IsInvalidArgument(status);  // It has gained a holder.
    if (!status.ok()) break;
  }
  return has_changed;
}

absl::StatusOr<std::shared_ptr<Block>> Evictions::BringBack(const Block& stand_in) {
  Residence& residence = *stand_in.residence;
  if (std::shared_ptr<Block> resident = residence.on_gpu()) return resident;
  const Trace trace("bring back");
  // A holder that raced with the eviction may have kept it.
  std::shared_ptr<Block> block = allocator_.Find(stand_in.id);
  if (block == nullptr) {
    ASSIGN_OR_RETURN(block, allocator_.Allocate({stand_in.device, stand_in.layout, stand_in.traits},
                                                stand_in.id));
    block->is_sealed = true;
    if (Block::Table table = stand_in.table()) block->SetTable(std::move(table));
    RETURN_IF_ERROR(copy_block_(*residence.host_copy(), *block));
  }
  block->last_used = counter_.Next();
  residence.SetOnGpu(block);
  MutexLock lock(&mutex_);
  ++totals_[stand_in.device.index()].returns;
  return block;
}

int64_t Evictions::EvictableBytes(Device device, absl::Time time) {
  int64_t bytes = 0;
  for (const EntryPtr& entry : ResidentOn(device)) {
    const Block& block = *entry->view.block;
    const bool is_newly_held = holds_.HeldSince(block).value_or(time) > time;
    if (is_newly_held || !block.residence->is_in_use()) bytes += FootprintOf(block);
  }
  return bytes;
}

std::string Evictions::Explain(Device device) {
  constexpr size_t kShown = 5;
  std::vector<std::string> reasons;
  for (const EntryPtr& entry : ResidentOn(device)) {
    if (reasons.size() == kShown) break;
    if (ResidenceOf(entry).is_in_use()) {
      reasons.push_back(DescribeUse(*entry));
    } else if (ResidenceOf(entry).host_copy() == nullptr &&
               FootprintOf(*entry->view.block) > allocator_.RoomOn(Device::Cpu())) {
      reasons.push_back("host memory has no room for " + Quote(entry->name));
    }
  }
  return reasons.empty() ? "" : ". Not evicted: " + absl::StrJoin(reasons, "; ");
}

Evictions::Totals Evictions::TotalsOf(Device device) {
  int64_t evicted_bytes = 0;
  for (const EntryPtr& entry : OneForEach(catalog_.Evictable(), device, /*evicted=*/true)) {
    evicted_bytes += RoundUpToAlignment(entry->view.block->layout.nbytes());
  }
  MutexLock lock(&mutex_);
  Totals totals = totals_[device.index()];
  totals.evicted_bytes = evicted_bytes;
  return totals;
}

}  // namespace bufsrv::server
