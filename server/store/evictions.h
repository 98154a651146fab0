// Moves evictable buffers between their GPU and host memory.
#ifndef BUFSRV_SERVER_STORE_EVICTIONS_H_
#define BUFSRV_SERVER_STORE_EVICTIONS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/util/mutex.h"
#include "common/util/weak_map.h"
#include "server/memory/memory_queue.h"
#include "server/names/catalog.h"
#include "server/names/holds.h"

namespace bufsrv::server {

// To evict a buffer is to drop its stand-in's share of the GPU block, once there is a host copy. So
// whoever still has a share keeps valid memory, and no race with a holder can do harm. The data
// never changes, so the host copy is made once, and stays as long as the stand-in.
//
// Thread-safe. Its calls may wait for the GPU and the keeper, unless they say otherwise.
class Evictions {
 public:
  // Copies all of one block into another. One of the two is on a GPU.
  using CopyBlock = std::function<absl::Status(const Block& from, const Block& to)>;

  // One GPU's figures.
  struct Totals {
    int64_t evicted_bytes = 0;  // now
    int64_t evictions = 0;
    int64_t returns = 0;
  };

  Evictions(Allocator& allocator, MemoryQueue& queue, Catalog& catalog, Holds& holds,
            Counter& counter, CopyBlock copy_block)
      : allocator_(allocator),
        queue_(queue),
        catalog_(catalog),
        holds_(holds),
        counter_(counter),
        copy_block_(std::move(copy_block)) {}

  // What a name should have for `block`: its stand-in, or itself if it cannot be evicted. Never
  // waits.
  std::shared_ptr<Block> StandInFor(std::shared_ptr<Block> block);
  // Makes the stand-in of a buffer that has only a host copy, after a restart.
  std::shared_ptr<Block> Adopt(uint64_t id, Device device, Traits traits,
                               std::shared_ptr<Block> host_copy);
  // Null if no stand-in has the id. Never waits.
  std::shared_ptr<Block> Find(uint64_t id);

  // Evicts the entry's buffer, and waits until its GPU memory is freed. InvalidArgument, naming the
  // holders, if it is in use, and ResourceExhausted if the host has no room.
  absl::Status Evict(const Entry& entry);
  // The allocator's MakeRoom. It evicts buffers that are not in use, the least recently used first,
  // but none unless that gives all of `bytes`.
  bool MakeRoom(Device device, int64_t bytes);
  // Returns the stand-in's block on the GPU, which it makes and fills if need be. NoRoom() if there
  // is no room now. Only the MemoryQueue's thread for that GPU may call it.
  absl::StatusOr<std::shared_ptr<Block>> BringBack(const Block& stand_in);

  // The MemoryQueue's EvictableBytes.
  int64_t EvictableBytes(Device device, absl::Time time);
  // Sentences on why the device's evictable names stay there. Empty if it has none.
  std::string Explain(Device device);
  Totals TotalsOf(Device device);

 private:
  // An entry for each evictable buffer that is on the device now.
  std::vector<EntryPtr> ResidentOn(Device device);
  int64_t EvictionsFrom(Device device);
  std::string DescribeUse(const Entry& entry);
  // Returns the id of the allocation that has lost its tenant. The caller has locked
  // `eviction_mutex_`.
  absl::StatusOr<uint64_t> MoveOut(const Entry& entry);
  absl::Status MakeHostCopy(const Block& stand_in);
  std::shared_ptr<Block> Track(uint64_t id, Device device, const Block& like, Traits traits)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Allocator& allocator_;
  MemoryQueue& queue_;
  Catalog& catalog_;
  Holds& holds_;
  Counter& counter_;
  const CopyBlock copy_block_;

  Mutex eviction_mutex_;  // makes evictions run one at a time; it guards no state
  Mutex mutex_;
  WeakMap<uint64_t, Block> stand_ins_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Totals> totals_ ABSL_GUARDED_BY(mutex_);  // by GPU, without `evicted_bytes`
};

// The usual Evictions::CopyBlock. It pins the host's side, so that each return runs at the bus's
// speed.
absl::Status CopyBlockByDma(const Block& from, const Block& to);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_EVICTIONS_H_
