// Hands out buffers from every device's pool, and gives memory back once no client maps it.
#ifndef BUFSRV_SERVER_MEMORY_ALLOCATOR_H_
#define BUFSRV_SERVER_MEMORY_ALLOCATOR_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "common/util/mutex.h"
#include "server/memory/block.h"
#include "server/memory/counter.h"
#include "server/memory/pool.h"
#include "server/memory/quota.h"

namespace bufsrv::server {

// One device's memory. The fields are those of StatsResponse.Device.
struct Usage {
  int64_t buffers = 0;
  int64_t used_bytes = 0;
  int64_t retired_bytes = 0;
  int64_t reserved_bytes = 0;
  int64_t limit_bytes = 0;
};

// A client that takes longer than this to unmap is paused, or has long kernels running.
inline constexpr absl::Duration kPromptUnmap = absl::Milliseconds(200);

// Why an allocation found no room, if waiting could change that.
enum class Shortage : uint8_t {
  kNone,         // Success, another kind of failure, or a buffer that can never fit.
  kClientLimit,  // The maker's own buffers are at --client-limit.
  kInUse,        // Other buffers have the memory.
  kBeingFreed,   // Idle allocations have the memory, and clients have been asked to unmap them.
};
// Returns a ResourceExhausted status that carries `shortage`. Annotate() drops the shortage.
absl::Status NoRoom(Shortage shortage, absl::string_view message);
Shortage ShortageOf(const absl::Status& status);

// A buffer to be made.
struct BlockSpec {
  Device device;
  Layout layout;  // in C order
  Traits traits = {};
};

std::unique_ptr<MemorySource> OpenMemory(Device device, MemoryKind kind);
// The most that buffers may take of a device that has `total_bytes`.
int64_t LimitFor(const Quota& quota, Device device, int64_t total_bytes);

// Its thread, the janitor, gives up allocations that have been idle for `pool_ttl`: it asks the
// sessions that map one to unmap it, and frees it when all have answered or ended.
//
// No method waits for memory: MemoryQueue does that. Thread-safe. The driver is called only outside
// the lock. The allocator must outlive its blocks.
class Allocator {
 public:
  struct Options {
    Quota limit = {};
    Quota client_limit = {};  // on the live buffers that one session has made
    absl::Duration pool_ttl = absl::Seconds(3);
    // How long a request that is short of memory waits for clients to unmap idle allocations.
    absl::Duration unmap_wait = absl::Seconds(2);
    MemoryKind gpu_memory = MemoryKind::kIpc;  // for buffers whose Traits name no kind
    std::function<std::unique_ptr<MemorySource>(Device, MemoryKind)> open_source = OpenMemory;
  };
  // Asks a session to unmap an allocation. It must not block.
  using Notify = std::function<void(uint64_t session, uint64_t allocation, bool urgent)>;

  // Tries to free that many bytes of the device's buffers. Returns whether to look for room again.
  // It is called with no lock held, and may wait for the GPU.
  using MakeRoom = std::function<bool(Device device, int64_t bytes)>;

  Allocator(Options options, Counter& counter, MakeRoom make_room);
  ~Allocator();

  // Each replaces a callback. Once it returns, the old callback is not running.
  void SetNotify(Notify notify);
  // `on_room` runs under the allocator's lock whenever memory comes free.
  void SetOnRoom(std::function<void()> on_room);

  // Makes a buffer, from the pool if it can. NoRoom() if there is no room now. `id` is for a buffer
  // that comes back from the host. With `from_pool_only`, it fails rather than call the driver.
  absl::StatusOr<std::shared_ptr<Block>> Allocate(const BlockSpec& spec,
                                                  std::optional<uint64_t> id = {},
                                                  bool from_pool_only = false);
  // How many bytes the device could give now, once its idle allocations were freed.
  int64_t RoomOn(Device device);
  // An estimate of the memory in the device's buffers that were made after `time`. It leaves out
  // evictable buffers.
  int64_t BytesMadeSince(Device device, absl::Time time);
  bool IsFreed(uint64_t allocation);
  // Keeps the block's memory from being reused or freed until the result is dropped. If the block
  // goes first, its memory counts as retired meanwhile.
  std::shared_ptr<void> KeepMemory(const Block& block);
  // Takes over a durable buffer from before a restart. `allocation` is null if it has no bytes.
  std::shared_ptr<Block> Adopt(uint64_t id, Device device, const Layout& layout,
                               std::unique_ptr<Allocation> allocation, Traits traits);
  // Null if the block is gone. One whose memory KeepMemory() still keeps comes back.
  std::shared_ptr<Block> Find(uint64_t id);

  Usage UsageOf(Device device);
  // Whether no block exists.
  bool empty();
  // Whether no allocation exists, not even in a pool.
  bool has_freed_all();
  bool has_used_a_gpu();

  // The block's allocation is not freed until the session has unmapped it, or has ended.
  void NoteMapped(const Block& block, uint64_t session);
  void NoteUnmapped(uint64_t allocation, uint64_t session);
  // The session keeps its mapping, so the allocation returns to the pool, unless it is wanted
  // urgently.
  void NoteKept(uint64_t allocation, uint64_t session);
  void ForgetSession(uint64_t session);

 private:
  struct DeviceMemory {
    // What is reserved now, and could be freed without taking a buffer from anyone.
    int64_t freeable_bytes() const { return pool.idle_bytes() + leaving_bytes; }

    std::map<MemoryKind, std::unique_ptr<MemorySource>> sources;  // never changes
    Pool pool;
    Usage usage;
    std::optional<int64_t> client_limit;
    absl::flat_hash_map<uint64_t, int64_t> made_by = {};  // bytes, under a client limit
    int64_t leaving_bytes = 0;  // in allocations that were given up and are not yet freed
    uint64_t frees = 0;         // how many allocations have been freed
    // Sizes of live buffers, by the start of the quarter second in which they were made.
    std::map<absl::Time, int64_t> bytes_by_age = {};
    // For the janitor's next round.
    bool is_unmap_urgent = false;
    bool frees_all_idle = false;
  };
  // An allocation that was given up, and that some session may still map.
  struct Leaving {
    DeviceMemory* memory;
    std::unique_ptr<Allocation> allocation;
    bool unmap_requested = false;
    absl::Time urgently_requested_at = absl::InfiniteFuture();
    absl::flat_hash_set<uint64_t> kept_by = {};
  };
  // The shares that KeepMemory() has given for one block, and the block once it has gone.
  struct Kept {
    int64_t shares = 0;
    std::unique_ptr<Block> gone;
  };
  struct Need : Tenant {
    Device device;
  };

  absl::StatusOr<Need> NeedOf(const BlockSpec& spec) const;
  // Null if nothing has used the device yet.
  DeviceMemory* FindDevice(Device device) ABSL_LOCKS_EXCLUDED(mutex_);
  DeviceMemory& OpenDevice(Device device) ABSL_LOCKS_EXCLUDED(mutex_);

  // Counts bytes against a session's limit.
  static absl::Status Charge(DeviceMemory& memory, uint64_t maker, int64_t size);
  static void Refund(DeviceMemory& memory, uint64_t maker, int64_t size);
  // Finds a place. Both let go of the lock while they call the driver. If there is no room,
  // `missing` is how many bytes would have to be freed.
  absl::StatusOr<Extent> Take(DeviceMemory& memory, const Need& need, bool from_pool_only)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Extent> TakeNew(DeviceMemory& memory, const Need& need, int64_t& missing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // As TakeNew(), but it has buffers evicted where idle memory cannot make up for what is missing.
  absl::StatusOr<Extent> TakeNewOrEvict(DeviceMemory& memory, const Need& need, int64_t& missing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Has the janitor ask urgently for the allocations that are leaving. It gives up the pool's idle
  // allocations too, but only if that makes up for what is missing: other buffers would have come
  // from them, and unmapping them may stall clients' kernels.
  void FreeIdleMemory(DeviceMemory& memory, int64_t missing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Takes ownership of a new block. Its last share calls Return().
  std::shared_ptr<Block> Track(DeviceMemory& memory, Block* block)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Return(std::unique_ptr<Block> block, absl::Time made) ABSL_LOCKS_EXCLUDED(mutex_);
  void ReturnToPool(DeviceMemory& memory, const Extent& extent, bool retire)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Wakes the janitor if an idle allocation is due before it would wake by itself.
  void Schedule(const DeviceMemory& memory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // One round of the janitor's work. Returns whether there was any.
  bool Sweep() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunJanitor();

  const Options options_;
  Counter& counter_;
  const MakeRoom make_room_;

  Mutex notify_mutex_;
  Notify notify_ ABSL_GUARDED_BY(notify_mutex_);

  Mutex mutex_;
  std::function<void()> on_room_ ABSL_GUARDED_BY(mutex_) = [] {};
  CondVar janitor_needed_;
  CondVar block_returned_;
  std::map<int, DeviceMemory> devices_ ABSL_GUARDED_BY(mutex_);  // by index; never shrinks
  absl::flat_hash_map<uint64_t, Leaving> leaving_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, std::weak_ptr<Block>> blocks_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, Kept> kept_ ABSL_GUARDED_BY(mutex_);  // by block
  absl::flat_hash_set<uint64_t> unfreed_ ABSL_GUARDED_BY(mutex_);     // every allocation's id
  absl::Time janitor_wakes_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread janitor_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_ALLOCATOR_H_
