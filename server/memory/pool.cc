#include "server/memory/pool.h"

#include <algorithm>
#include <utility>

namespace bufsrv::server {
namespace {

// Slabs have one unit until this many allocations are in use. Then a new one has a sixteenth of
// their bytes, so that the default 1,024 descriptors last for about 200 GiB.
constexpr size_t kManyAllocations = 128;
constexpr int64_t kLargestSlab = 256 << 20;

bool MayFillGap(const Tenant& tenant) {
  return !tenant.single_use && (tenant.size <= kMaxSlabTenant || !tenant.is_slot);
}

}  // namespace

int64_t Pool::AllocationSizeFor(int64_t size) {
  return (size + kAllocationUnit - 1) / kAllocationUnit * kAllocationUnit;
}

int64_t Pool::SlabSizeFor(const Tenant& tenant) const {
  if (!MayFillGap(tenant)) return 0;
  const bool are_many = allocations_.size() - idle_.size() >= kManyAllocations;
  const int64_t bytes =
      are_many ? std::min(AllocationSizeFor(occupied_bytes_ / 16), kLargestSlab) : kAllocationUnit;
  return tenant.size <= std::max(kMaxSlabTenant, bytes / 8) ? bytes : 0;
}

int64_t Pool::LargestFit(int64_t size) const {
  const int64_t needed = AllocationSizeFor(size);
  if (size <= kMaxSlabTenant) return needed;
  return needed + std::max(needed / 8, std::min(needed, cheap_bytes_));
}

std::optional<Extent> Pool::Take(const Tenant& tenant) {
  if (tenant.single_use) return std::nullopt;
  const int64_t size = tenant.size;
  const int64_t slab_size = SlabSizeFor(tenant);
  auto& [gaps, reusable, draining] = VacanciesIn(tenant.kind);
  if (const auto gap = gaps.lower_bound({size, 0, 0}); MayFillGap(tenant) && gap != gaps.end()) {
    const auto [gap_size, id, offset] = *gap;
    Allocation& slab = *allocations_.at(id);
    RemoveGap(slab, offset);
    AddGap(slab, offset + size, gap_size - size);
    ++slab.tenants;
    return Extent{&slab, offset, size};
  }
  const auto fit = reusable.lower_bound({size, 0});
  if (fit == reusable.end() || fit->first > std::max(LargestFit(size), slab_size)) {
    return std::nullopt;
  }
  Allocation& allocation = *allocations_.at(fit->second);
  reusable.erase(fit);
  idle_.erase({allocation.idle_since, allocation.id});
  idle_bytes_ -= allocation.size;
  return MoveIn(allocation, size, slab_size > 0);
}

std::optional<Extent> Pool::TakeAsLastResort(const Tenant& tenant) {
  const Allocation* const slab = VacanciesIn(tenant.kind).draining;
  if (slab == nullptr || !MayFillGap(tenant) || tenant.size >= slab->size) return std::nullopt;
  SetDraining(tenant.kind, nullptr);
  return Take(tenant);
}

Extent Pool::Add(std::unique_ptr<Allocation> allocation, int64_t size, bool is_slab) {
  // Idle allocations that are a little smaller than the new one expire early, since it can take
  // their buffers. Otherwise buffers of varying size would leave one behind at each new largest
  // size.
  const auto& reusable = VacanciesIn(allocation->kind).reusable;
  for (auto smaller = reusable.lower_bound({allocation->size, 0});
       !allocation->single_use && smaller != reusable.begin();) {
    if (LargestFit((--smaller)->first) < allocation->size) break;
    Allocation& outdone = *allocations_.at(smaller->second);
    if (outdone.size > kAllocationUnit) SetIdle(outdone, absl::InfinitePast());
  }
  Allocation& added = *allocation;
  allocations_.emplace(added.id, std::move(allocation));
  return MoveIn(added, size, is_slab);
}

Extent Pool::MoveIn(Allocation& allocation, int64_t size, bool is_slab) {
  allocation.tenants = 1;
  allocation.is_slab = is_slab;
  occupied_bytes_ += allocation.size;
  if (is_slab) AddGap(allocation, size, allocation.size - size);
  return {&allocation, 0, size};
}

void Pool::Return(const Extent& extent, bool retire, absl::Time now) {
  Allocation& allocation = *extent.allocation;
  --allocation.tenants;
  if (retire) allocation.retired_bytes += extent.size;
  Vacancies& vacancies = VacanciesIn(allocation.kind);
  if (allocation.tenants > 0) {
    if (!retire) Vacate(extent);
    if (retire && vacancies.draining == nullptr) SetDraining(allocation.kind, &allocation);
    return;
  }
  occupied_bytes_ -= allocation.size;
  while (!allocation.gaps.empty()) RemoveGap(allocation, allocation.gaps.begin()->first);
  if (vacancies.draining == &allocation) vacancies.draining = nullptr;
  if (allocation.retired_bytes > 0) allocation.retired_bytes = allocation.size;
  if (allocation.is_reusable()) vacancies.reusable.insert({allocation.size, allocation.id});
  SetIdle(allocation, allocation.is_reusable() ? now : absl::InfinitePast());
}

void Pool::Vacate(const Extent& extent) {
  Allocation& slab = *extent.allocation;
  int64_t begin = extent.offset;
  int64_t end = begin + extent.size;
  if (const auto after = slab.gaps.find(end); after != slab.gaps.end()) {
    end += after->second;
    RemoveGap(slab, after->first);
  }
  if (const auto next = slab.gaps.lower_bound(begin); next != slab.gaps.begin()) {
    if (const auto [offset, size] = *std::prev(next); offset + size == begin) {
      begin = offset;
      RemoveGap(slab, offset);
    }
  }
  AddGap(slab, begin, end - begin);
}

void Pool::SetDraining(MemoryKind kind, Allocation* slab) {
  Vacancies& vacancies = VacanciesIn(kind);
  if (const Allocation* const old = std::exchange(vacancies.draining, slab)) {
    for (const auto& [offset, size] : old->gaps) vacancies.gaps.insert({size, old->id, offset});
  }
  if (slab == nullptr) return;
  for (const auto& [offset, size] : slab->gaps) vacancies.gaps.erase({size, slab->id, offset});
}

std::vector<std::unique_ptr<Allocation>> Pool::RemoveIdleSince(absl::Time time) {
  std::vector<std::unique_ptr<Allocation>> removed;
  while (!idle_.empty() && idle_.begin()->first <= time) {
    removed.push_back(std::move(allocations_.extract(idle_.begin()->second).mapped()));
    VacanciesIn(removed.back()->kind).reusable.erase({removed.back()->size, removed.back()->id});
    idle_.erase(idle_.begin());
    idle_bytes_ -= removed.back()->size;
  }
  return removed;
}

void Pool::Restore(std::unique_ptr<Allocation> allocation, absl::Time idle_since) {
  VacanciesIn(allocation->kind).reusable.insert({allocation->size, allocation->id});
  SetIdle(*allocation, idle_since);
  const uint64_t id = allocation->id;
  allocations_.emplace(id, std::move(allocation));
}

absl::Time Pool::OldestIdle() const {
  return idle_.empty() ? absl::InfiniteFuture() : idle_.begin()->first;
}

void Pool::ForgetSession(uint64_t session) {
  for (const auto& [id, allocation] : allocations_) allocation->mapped_by.erase(session);
}

void Pool::AddGap(Allocation& allocation, int64_t offset, int64_t size) {
  if (size == 0) return;
  allocation.gaps[offset] = size;
  Vacancies& vacancies = VacanciesIn(allocation.kind);
  if (vacancies.draining != &allocation) vacancies.gaps.insert({size, allocation.id, offset});
}

void Pool::RemoveGap(Allocation& allocation, int64_t offset) {
  VacanciesIn(allocation.kind).gaps.erase({allocation.gaps.at(offset), allocation.id, offset});
  allocation.gaps.erase(offset);
}

void Pool::SetIdle(Allocation& allocation, absl::Time since) {
  if (idle_.erase({allocation.idle_since, allocation.id}) == 0) idle_bytes_ += allocation.size;
  allocation.idle_since = since;
  idle_.insert({since, allocation.id});
}

}  // namespace bufsrv::server
