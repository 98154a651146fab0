#ifndef BUFSRV_SERVER_MEMORY_BLOCK_H_
#define BUFSRV_SERVER_MEMORY_BLOCK_H_

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "bufsrv/device.h"
#include "bufsrv/layout.h"
#include "common/core/bundle_table.h"
#include "common/util/mutex.h"
#include "server/memory/pool.h"

namespace bufsrv::server {

// How a buffer is to be made, beside its device and its layout.
struct Traits {
  // Whether its allocation is for it alone, and never reused. After a restart nobody knows who maps
  // a durable buffer, and only a whole mapping can be read-only.
  bool is_single_use() const { return durable || readonly; }

  template <typename Message>
  void Describe(Message& out) const {
    out.set_durable(durable);
    out.set_readonly(readonly);
    out.set_evictable(evictable);
  }

  bool durable = false;
  bool readonly = false;
  bool evictable = false;
  bool is_slot = false;  // of a channel
  uint64_t maker = 0;    // the session whose limit it counts against, if any
  // On a GPU. By default the allocator's own kind, or for single use VMM.
  std::optional<MemoryKind> kind = {};
};

struct Block;

// Where an evictable buffer's bytes are: on its GPU, in host memory, or both. Thread-safe.
class Residence {
 public:
  // Null while it is evicted.
  std::shared_ptr<Block> on_gpu() const {
    MutexLock lock(&mutex_);
    return on_gpu_;
  }
  bool is_evicted() const { return shares_on_gpu() == 0; }
  // Whether a hold, a ticket or a conversion has the memory on the GPU.
  bool is_in_use() const { return shares_on_gpu() > 1; }
  void SetOnGpu(std::shared_ptr<Block> block) {
    MutexLock lock(&mutex_);
    on_gpu_.swap(block);
  }
  // Gives the memory on the GPU up, unless that is in use.
  std::shared_ptr<Block> TakeFromGpu() {
    MutexLock lock(&mutex_);
    return on_gpu_.use_count() == 1 ? std::exchange(on_gpu_, nullptr) : nullptr;
  }

  // Null until the first eviction.
  std::shared_ptr<Block> host_copy() const {
    MutexLock lock(&mutex_);
    return host_copy_;
  }
  void SetHostCopy(std::shared_ptr<Block> block) {
    MutexLock lock(&mutex_);
    host_copy_.swap(block);
  }

 private:
  int64_t shares_on_gpu() const {
    MutexLock lock(&mutex_);
    return on_gpu_.use_count();
  }

  mutable Mutex mutex_;
  std::shared_ptr<Block> on_gpu_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Block> host_copy_ ABSL_GUARDED_BY(mutex_);
};

// The daemon's record of one buffer. Names, holds, tickets and slots share it, and its memory goes
// back to the pool with the last of them. Thread-safe.
//
// An evictable GPU buffer's names have a *stand-in* instead: a block with the same id, no memory,
// and a `residence`.
struct Block {
  using Table = std::shared_ptr<const BundleTable>;

  ~Block() { delete shared_table.load(); }

  std::byte* data() const {
    return extent.allocation != nullptr ? extent.allocation->region->data() + extent.offset
                                        : nullptr;
  }

  bool is_evicted() const { return residence != nullptr && residence->is_evicted(); }

  // Null unless the buffer is a bundle.
  Table table() const {
    const Table* const set = shared_table;
    return set != nullptr ? *set : nullptr;
  }
  // Makes the buffer a bundle. False if it is one already.
  bool SetTable(Table table) {
    const Table* const fresh = new Table(std::move(table));
    const Table* none = nullptr;
    if (shared_table.compare_exchange_strong(none, fresh)) return true;
    delete fresh;
    return false;
  }

  const uint64_t id;
  const Device device;
  const Layout layout;  // as it was made: C order
  const Extent extent;  // with no allocation if there are no bytes
  Traits traits;        // It changes only while nothing shares the block.
  const std::unique_ptr<Residence> residence = nullptr;
  // A read-only buffer has been published, so not even its maker may write to it.
  std::atomic<bool> is_sealed = false;
  // When an evictable buffer last gained or lost a user, as a number from the Counter.
  std::atomic<uint64_t> last_used = 0;
  // Set when a client dies while it holds the buffer, since the client's kernels may still use it.
  std::atomic<bool> retire = false;
  std::atomic<const Table*> shared_table = nullptr;  // owned; use table() and SetTable()
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_BLOCK_H_
