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
#include "server/memory/patience.h"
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

std::unique_ptr<MemorySource> OpenMemory(Device device, MemoryKind kind);
// The most that buffers may take of a device that has `total_bytes`.
int64_t LimitFor(const Quota& quota, Device device, int64_t total_bytes);

// Its thread, the janitor, gives up allocations that have been idle for `pool_ttl`: it asks the
// sessions that map one to unmap it, and frees it when all have answered or ended.
//
// Thread-safe. It calls the driver only outside its lock. It must outlive its blocks.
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

  // Tries to give back that many bytes of a GPU's buffers. Returns whether to look for room again.
  // It is called with no lock held, and may wait for the GPU.
  using MakeRoom = std::function<bool(Device device, int64_t bytes)>;

  Allocator(Options options, Counter& counter, MakeRoom make_room);
  ~Allocator();

  // Once this returns, the old function is not running.
  void SetNotify(Notify notify);

  // Makes a buffer, from the pool if it can. ResourceExhausted if there is no room, or
  // DeadlineExceeded if it waited for some. `id` is for a buffer that comes back from the host.
  absl::StatusOr<std::shared_ptr<Block>> Allocate(Device device, const Layout& layout,
                                                  Patience patience, Traits traits = {},
                                                  std::optional<uint64_t> id = {});
  // How many bytes the device could give now, once its idle allocations were freed.
  int64_t RoomOn(Device device);
  // Waits until an allocation that has no tenant is freed, for at most `unmap_wait`.
  void AwaitFreed(uint64_t allocation);
  // Waits until memory has come free since the call that returned `seen`, or for `limit`.
  uint64_t AwaitRoom(uint64_t seen, absl::Duration limit);
  // Takes over a durable buffer from before a restart. `allocation` is null if it has no bytes.
  std::shared_ptr<Block> Adopt(uint64_t id, Device device, const Layout& layout,
                               std::unique_ptr<Allocation> allocation, Traits traits);
  // Null if the block is gone.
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
    absl::Time made_room = absl::InfinitePast();  // when MakeRoom last did
    // For the janitor's next round.
    bool pressed = false;  // ask urgently for what is leaving
    bool empties = false;  // give up every idle allocation
  };
  // An allocation that was given up, and that some session may still map.
  struct Leaving {
    DeviceMemory* memory;
    std::unique_ptr<Allocation> allocation;
    bool told = false;  // whether its sessions have been
    absl::Time told_urgently = absl::InfiniteFuture();
    absl::flat_hash_set<uint64_t> kept_by = {};
  };
  // What a buffer needs of the pool, and how long it may wait for that.
  struct Need {
    Device device;
    int64_t size;
    MemoryKind kind;
    bool single_use;
    bool at_once;
    absl::Duration timeout;
    absl::Time since;
  };

  absl::StatusOr<MemoryKind> KindFor(Device device, const Traits& traits) const;
  // Null if nothing has used the device yet.
  DeviceMemory* FindDevice(Device device) ABSL_LOCKS_EXCLUDED(mutex_);
  DeviceMemory& OpenDevice(Device device) ABSL_LOCKS_EXCLUDED(mutex_);

  // None of these waits for room: they fail with WouldWait() while the request still may.

  // Counts bytes against a session's limit.
  static absl::Status Charge(DeviceMemory& memory, uint64_t maker, const Need& need);
  static void Refund(DeviceMemory& memory, uint64_t maker, int64_t size);
  // Finds a place. Both let go of the lock while they call the driver. If there is no room,
  // `missing` is how many bytes would have to be freed.
  absl::StatusOr<Extent> Take(DeviceMemory& memory, const Need& need)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Extent> TakeNew(DeviceMemory& memory, const Need& need, int64_t& missing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // As TakeNew(), but it has buffers evicted where idle memory cannot make up for what is missing.
  absl::StatusOr<Extent> TakeNewOrEvict(DeviceMemory& memory, const Need& need, int64_t& missing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Has the janitor free idle memory, if that can make up for what is missing. Others' buffers
  // would have come from that memory, and unmapping it may stall their kernels, so it is never
  // given up in vain.
  void Press(DeviceMemory& memory, int64_t missing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Takes ownership of a new block. Its last share calls Return().
  std::shared_ptr<Block> Track(DeviceMemory& memory, Block* block)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Return(const Block& block) ABSL_LOCKS_EXCLUDED(mutex_);

  void NoteRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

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
  CondVar room_changed_;
  uint64_t room_changes_ ABSL_GUARDED_BY(mutex_) = 0;
  CondVar janitor_needed_;
  std::map<int, DeviceMemory> devices_ ABSL_GUARDED_BY(mutex_);  // by index; never shrinks
  absl::flat_hash_map<uint64_t, Leaving> leaving_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, std::weak_ptr<Block>> blocks_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> unfreed_ ABSL_GUARDED_BY(mutex_);  // every allocation's id
  absl::Time janitor_wakes_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread janitor_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_ALLOCATOR_H_
