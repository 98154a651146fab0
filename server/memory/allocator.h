// Hands out buffers from every device's pool, and gives memory back once no client maps it.
#ifndef BUFSRV_SERVER_MEMORY_ALLOCATOR_H_
#define BUFSRV_SERVER_MEMORY_ALLOCATOR_H_

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "bufsrv/device.h"
#include "bufsrv/layout.h"
#include "common/util/mutex.h"
#include "server/memory/counter.h"
#include "server/memory/pool.h"
#include "server/memory/quota.h"

namespace bufsrv::server {

// What sets a buffer apart from a plain one.
struct Traits {
  bool durable = false;
  uint64_t maker = 0;  // the session whose limit it counts against, if any
};

// The memory of one buffer. It goes back to the pool with its last reference.
struct Block {
  std::byte* data() const {
    return extent.allocation != nullptr ? extent.allocation->region->data() + extent.offset
                                        : nullptr;
  }

  const uint64_t id;
  const Device device;
  const Layout layout;  // as it was made: C order
  const Extent extent;  // with no allocation if there are no bytes
  const Traits traits;
  // Set when a holder dies, since its kernels may outlive it.
  std::atomic<bool> retire = false;
  // A bundle's table. It is set once, soon after the block is made.
  std::atomic<std::shared_ptr<const BundleTable>> table = {};
};

// How long a request may wait, and whether its caller has gone.
struct Patience {
  absl::Duration timeout = {};
  std::function<bool()> cancelled = [] { return false; };
};

struct Usage {
  int64_t buffers = 0;
  int64_t used_bytes = 0;
  int64_t retired_bytes = 0;
  int64_t reserved_bytes = 0;
  int64_t limit_bytes = 0;
};

// Thread-safe. Outlives its blocks.
class Allocator {
 public:
  struct Options {
    Quota limit = {};
    Quota client_limit = {};  // on the live buffers that one session has made
    absl::Duration pool_ttl = absl::Seconds(3);
    // How long a request that is short of memory waits for clients to unmap idle allocations.
    absl::Duration unmap_wait = absl::Seconds(2);
    std::function<std::unique_ptr<MemorySource>(Device)> open_source = [](Device device) {
      return device.is_gpu() ? IpcMemory(device.index()) : HostMemory();
    };
  };
  // Asks a session to unmap an allocation. It must not block.
  using Notify = std::function<void(uint64_t session, uint64_t allocation, bool urgent)>;

  Allocator(Options options, Counter& counter);
  ~Allocator();

  // Once this returns, the old function is not running.
  void SetNotify(Notify notify);

  // ResourceExhausted if there is no room, or DeadlineExceeded if it waited for some.
  absl::StatusOr<std::shared_ptr<Block>> Allocate(Device device, const Layout& layout,
                                                  Patience patience, Traits traits = {});
  // Null unless the pool has the room, and `maker` is within its limit. It never waits.
  std::shared_ptr<Block> TakePooled(Device device, const Layout& layout, uint64_t maker);
  bool has_used_a_gpu();
  // Takes over a durable buffer from before a restart. `allocation` is null if it has no bytes.
  std::shared_ptr<Block> Adopt(uint64_t id, Device device, const Layout& layout, Traits traits,
                               std::unique_ptr<Allocation> allocation);
  // Null if the block is gone.
  std::shared_ptr<Block> Find(uint64_t id);
  Usage UsageOf(Device device);
  bool empty();

  // The block's allocation is not freed until the session has unmapped it, or has ended.
  void NoteMapped(const Block& block, uint64_t session);
  void NoteUnmapped(uint64_t allocation, uint64_t session);
  void ForgetSession(uint64_t session);

 private:
  struct Shelf {
    std::unique_ptr<MemorySource> source;
    Pool pool;
    Usage usage;
    std::optional<int64_t> client_limit;
    absl::flat_hash_map<uint64_t, int64_t> made_by = {};  // bytes, under a client limit
    int64_t leaving = 0;   // allocations that were given up and are not yet freed
    bool pressed = false;  // give up every idle allocation, urgently
  };
  struct Leaving {
    Shelf* shelf;
    std::unique_ptr<Allocation> allocation;
    std::optional<bool> told_urgently = {};
  };

  Shelf& ShelfOf(Device device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Counts bytes against a session's limit, once they fit; and takes that back, with a signal
  // that there is room.
  absl::Status Charge(Shelf& shelf, uint64_t maker, int64_t size, Patience& patience)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Refund(Shelf& shelf, uint64_t maker, int64_t size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitRoom(absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Extent> TryTake(Shelf& shelf, int64_t size, bool durable)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Extent> Take(Shelf& shelf, int64_t size, bool durable, const Patience& patience)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Block> Track(Block* block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Return(const Block& block);
  // Wakes the janitor if an idle allocation is due before it would wake by itself.
  void Schedule(const Shelf& shelf) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // One round of the janitor's work. Returns whether there was any.
  bool Sweep() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunJanitor();

  const Options options_;
  Counter& counter_;

  Mutex notify_mutex_;
  Notify notify_ ABSL_GUARDED_BY(notify_mutex_);

  Mutex mutex_;
  CondVar room_changed_;
  CondVar janitor_needed_;
  std::map<int, Shelf> shelves_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, Leaving> leaving_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, std::weak_ptr<Block>> blocks_ ABSL_GUARDED_BY(mutex_);
  absl::Time janitor_wakes_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread janitor_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_ALLOCATOR_H_
