// Decides where in one device's allocations each buffer lies. It only keeps accounts: it has no
// lock and no clock, and makes no driver call.
#ifndef BUFSRV_SERVER_MEMORY_POOL_H_
#define BUFSRV_SERVER_MEMORY_POOL_H_

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"
#include "common/core/bundle_table.h"
#include "common/memory/memory.h"

namespace bufsrv::server {

// The driver shares whole 2 MiB pages, so a smaller allocation would expose its neighbours.
inline constexpr int64_t kAllocationUnit = 2 << 20;
// Buffers up to this size always share slabs. See Pool::SlabSizeFor() for larger ones.
inline constexpr int64_t kMaxSlabTenant = kAllocationUnit / 2;

// One driver allocation or memfd. The buffers that lie in it are its tenants.
struct Allocation {
  // These never change.
  uint64_t id;
  int64_t size;
  std::unique_ptr<Region> region;
  MemoryKind kind;
  // It has one tenant, and is never reused.
  bool single_use = false;

  // The rest is guarded by whatever guards the pool.
  int64_t tenants = 0;
  bool is_slab = false;                         // Its first tenant has left the rest to others.
  int64_t retired_bytes = 0;                    // all of it, once it has some and no tenant
  absl::btree_map<int64_t, int64_t> gaps = {};  // of a slab in use: offset to size
  absl::Time idle_since = {};
  absl::flat_hash_set<uint64_t> mapped_by = {};  // sessions

  // Whether it may take a new tenant after its last has left.
  bool is_reusable() const { return retired_bytes == 0 && !single_use; }
};

// What a buffer needs of the pool.
struct Tenant {
  int64_t size;
  MemoryKind kind;
  bool single_use = false;
  bool is_slot = false;  // of a channel
};

// A buffer's place in an allocation.
struct Extent {
  Allocation* allocation = nullptr;
  int64_t offset = 0;
  int64_t size = 0;
};

// Sizes are multiples of kBufferAlignment. Not thread-safe.
//
// A retired place comes back only when its allocation is freed, which takes the last tenant's
// leaving. So one slab with such a place, of each kind, *drains*: its gaps are used only as a last
// resort. The gaps of any others are used as ever, so that many deaths do not cost a slab each.
class Pool {
 public:
  // A buffer takes an idle allocation that is at most 1/8 too large, or too large by no more than
  // both its own size and `cheap_bytes`.
  explicit Pool(int64_t cheap_bytes) : cheap_bytes_(cheap_bytes) {}

  // How large a new allocation must be for a buffer of this size.
  static int64_t AllocationSizeFor(int64_t size);
  // How large a new slab for the tenant should be, or 0 if that gets an allocation to itself.
  //
  // Each allocation may cost the daemon a descriptor, and its last unit is partly wasted. So once
  // there are many, slabs grow with the pool, and take any buffer of up to an eighth of their size.
  // Slots stay out of those, since a client pins only an allocation that one array mostly fills.
  int64_t SlabSizeFor(const Tenant& tenant) const;

  // Finds a place in memory which the pool has already.
  std::optional<Extent> Take(const Tenant& tenant);
  // The same in the slab that drains.
  std::optional<Extent> TakeAsLastResort(const Tenant& tenant);
  // Adds a new allocation, with a first tenant.
  Extent Add(std::unique_ptr<Allocation> allocation, int64_t size, bool is_slab);
  // Gives a place back. One that is retired is never given out again.
  void Return(const Extent& extent, bool retire, absl::Time now);

  // Removes the allocations that have had no tenant since `time`.
  std::vector<std::unique_ptr<Allocation>> RemoveIdleSince(absl::Time time);
  // The earliest time for which that would remove any; infinite if none is idle.
  absl::Time OldestIdle() const;
  // The size of all the allocations with no tenant.
  int64_t idle_bytes() const { return idle_bytes_; }
  // Takes back a reusable allocation that was removed.
  void Restore(std::unique_ptr<Allocation> allocation, absl::Time idle_since);

  // Removes the session from every allocation's `mapped_by`.
  void ForgetSession(uint64_t session);

 private:
  // The free places in one kind of memory, the smallest first.
  struct Vacancies {
    absl::btree_set<std::tuple<int64_t, uint64_t, int64_t>> gaps;  // size, allocation, offset
    absl::btree_set<std::pair<int64_t, uint64_t>> reusable;        // size, allocation
    Allocation* draining = nullptr;                                // `gaps` leaves its gaps out
  };

  Vacancies& VacanciesIn(MemoryKind kind) { return vacancies_[static_cast<size_t>(kind)]; }
  int64_t LargestFit(int64_t size) const;
  Extent MoveIn(Allocation& allocation, int64_t size, bool is_slab);
  void Vacate(const Extent& extent);
  void SetDraining(MemoryKind kind, Allocation* slab);
  void AddGap(Allocation& allocation, int64_t offset, int64_t size);
  void RemoveGap(Allocation& allocation, int64_t offset);
  void SetIdle(Allocation& allocation, absl::Time since);

  const int64_t cheap_bytes_;
  absl::flat_hash_map<uint64_t, std::unique_ptr<Allocation>> allocations_;
  std::array<Vacancies, 3> vacancies_;                     // by kind
  absl::btree_set<std::pair<absl::Time, uint64_t>> idle_;  // since, allocation
  int64_t idle_bytes_ = 0;
  int64_t occupied_bytes_ = 0;  // the size of all the allocations that have a tenant
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_POOL_H_
