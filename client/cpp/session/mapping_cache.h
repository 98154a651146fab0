#ifndef BUFSRV_CLIENT_CPP_SESSION_MAPPING_CACHE_H_
#define BUFSRV_CLIENT_CPP_SESSION_MAPPING_CACHE_H_

#include <atomic>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/runtime/fence.h"
#include "client/cpp/session/connection.h"
#include "common/memory/memory.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// The allocations that one session has mapped. Mapping is slow, so each stays mapped after its
// buffers have gone, until the daemon asks for it back. Thread-safe, and it maps and unmaps outside
// its lock.
class MappingCache {
 public:
  explicit MappingCache(std::shared_ptr<Connection> connection);
  MappingCache(MappingCache&&) = delete;
  ~MappingCache();

  // Call the first before fork(), and the second after it in both processes. The child drops the
  // caches' host mappings, which would otherwise keep pages that the daemon has freed.
  static void BeforeFork();
  static void AfterFork(bool in_child);

  // Maps the allocation in which `request` holds a buffer, or finds it mapped. With
  // `readonly`, a new mapping has no write access.
  absl::StatusOr<std::shared_ptr<Region>> Map(const v1::Allocation& allocation, Device device,
                                              bool readonly, uint64_t request,
                                              const Interruption& interruption);
  // Returns a second mapping of an allocation that Map() has mapped, without write access. It must
  // be host or VMM memory.
  absl::StatusOr<std::shared_ptr<Region>> MapAgainReadOnly(const v1::Allocation& allocation,
                                                           Device device, uint64_t request,
                                                           const Interruption& interruption);

  // Unmaps what the daemon has asked for, or with `all` everything, and tells the daemon. Returns
  // whether any still waits.
  //
  // Unmapping IPC memory waits for the process's running kernels, and meanwhile blocks its
  // launches. So unless the request is urgent, that waits until the GPU looks idle, and
  // is not known to be busy. If the process
  // has named a stream during the session, the look proves nothing, and the memory stays mapped
  // until `all`.
  //
  // Only the session's thread calls it.
  bool UnmapUnwanted(bool all, bool is_gpu_busy);

  bool has_gpu_memory() const { return gpu_mappings_ > 0; }

 private:
  struct Mapping {
    std::shared_ptr<Region> region;
    Device device;
    bool is_ipc;
    std::shared_ptr<Region> readonly_region = {};

    bool is_slow_to_unmap() const {
      return is_ipc || region->is_pinned() || (readonly_region && readonly_region->is_pinned());
    }
  };

  absl::StatusOr<std::unique_ptr<Region>> MapAnew(const v1::Allocation& allocation, Device device,
                                                  bool readonly, uint64_t request,
                                                  const Interruption& interruption);
  // False if it must wait for an idle moment.
  bool TryUnmap(uint64_t allocation, bool urgent, bool all, bool is_gpu_busy);

  const std::shared_ptr<Connection> connection_;
  const uint64_t streams_named_before_ = StreamsNamed();
  std::atomic<int64_t> gpu_mappings_ = 0;         // with one that is being unmapped
  absl::flat_hash_map<uint64_t, bool> unwanted_;  // to urgency; the session's thread's own
  Mutex& mutex_;                                  // one for all of the process's caches
  absl::flat_hash_map<uint64_t, Mapping> mappings_ ABSL_GUARDED_BY(mutex_);  // by allocation
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_MAPPING_CACHE_H_
