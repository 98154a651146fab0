#include "client/cpp/session/mapping_cache.h"

#include "absl/container/flat_hash_set.h"
#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "client/cpp/session/call.h"
#include "common/util/status.h"
#include "common/util/weak_map.h"

namespace bufsrv::internal {
namespace {

// Sessions with one daemon share each mapping, so that the same memory has the same address.
class SharedMappings {
 public:
  using Key = std::pair<uint64_t, uint64_t>;  // daemon, allocation

  static SharedMappings& Get() { return OnePerProcess<SharedMappings>(); }

  // Returns the mapping that there is, else `fresh`, which may be null.
  std::shared_ptr<Region> FindOrAdd(Key key, const std::shared_ptr<Region>& fresh) {
    MutexLock lock(&mutex_);
    if (std::shared_ptr<Region> region = regions_.Find(key)) return region;
    regions_.Set(key, fresh);
    return fresh;
  }

  // Returns the mapping that there is, or else opens the handle. Threads take turns, since closing
  // a second mapping would wait for the process's kernels.
  absl::StatusOr<std::shared_ptr<Region>> FindOrOpen(Key key, Device device,
                                                     const std::string& handle) {
    MutexLock lock(&opening_);
    if (std::shared_ptr<Region> region = FindOrAdd(key, nullptr)) return region;
    ASSIGN_OR_RETURN(const std::shared_ptr<Region> fresh, MapIpcMemory(device.index(), handle));
    return FindOrAdd(key, fresh);
  }

 private:
  Mutex opening_;
  Mutex mutex_;
  WeakMap<Key, Region> regions_ ABSL_GUARDED_BY(mutex_);
};

struct AllCaches {
  Mutex mutex;
  absl::flat_hash_set<MappingCache*> caches;
};

AllCaches* locked_for_fork = nullptr;

}  // namespace

MappingCache::MappingCache(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)), mutex_(OnePerProcess<AllCaches>().mutex) {
  MutexLock lock(&mutex_);
  OnePerProcess<AllCaches>().caches.insert(this);
}

MappingCache::~MappingCache() {
  MutexLock lock(&mutex_);
  OnePerProcess<AllCaches>().caches.erase(this);
}

void MappingCache::BeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  auto& all = OnePerProcess<AllCaches>();
  all.mutex.Lock();
  locked_for_fork = &all;
}

void MappingCache::AfterFork(bool in_child) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  if (!in_child) return locked_for_fork->mutex.Unlock();
  for (MappingCache* const cache : locked_for_fork->caches) {
    absl::erase_if(cache->mappings_, [](const auto& each) { return !each.second.device.is_gpu(); });
  }
}

absl::StatusOr<std::shared_ptr<Region>> MappingCache::Map(const v1::Allocation& allocation,
                                                          Device device, bool readonly,
                                                          uint64_t request,
                                                          const Interruption& interruption) {
  {
    MutexLock lock(&mutex_);
    if (const auto found = mappings_.find(allocation.id()); found != mappings_.end()) {
      return found->second.region;
    }
  }
  const SharedMappings::Key key = {connection_->daemon_id(), allocation.id()};
  std::shared_ptr<Region> region = SharedMappings::Get().FindOrAdd(key, nullptr);
  if (region == nullptr) {
    if (allocation.ipc_handle().empty()) {
      ASSIGN_OR_RETURN(const std::shared_ptr<Region> fresh,
                       MapAnew(allocation, device, readonly, request, interruption));
      region = SharedMappings::Get().FindOrAdd(key, fresh);
    } else {
      ASSIGN_OR_RETURN(region,
                       SharedMappings::Get().FindOrOpen(key, device, allocation.ipc_handle()));
    }
    if (device.is_gpu()) GuardExit();
  }
  MutexLock lock(&mutex_);
  const bool is_new =
      mappings_.emplace(allocation.id(), Mapping{region, device, !allocation.ipc_handle().empty()})
          .second;
  if (is_new && device.is_gpu()) ++gpu_mappings_;
  return region;
}

absl::StatusOr<std::shared_ptr<Region>> MappingCache::MapAgainReadOnly(
    const v1::Allocation& allocation, Device device, uint64_t request,
    const Interruption& interruption) {
  const auto find_or_add = [&](const std::shared_ptr<Region>& fresh) {
    MutexLock lock(&mutex_);
    const auto found = mappings_.find(allocation.id());
    if (found == mappings_.end()) return fresh;  // The daemon has gone.
    if (found->second.readonly_region == nullptr) found->second.readonly_region = fresh;
    return found->second.readonly_region;
  };
  if (std::shared_ptr<Region> known = find_or_add(nullptr)) return known;
  ASSIGN_OR_RETURN(const std::shared_ptr<Region> fresh,
                   MapAnew(allocation, device, /*readonly=*/true, request, interruption));
  return find_or_add(fresh);
}

absl::StatusOr<std::unique_ptr<Region>> MappingCache::MapAnew(const v1::Allocation& allocation,
                                                              Device device, bool readonly,
                                                              uint64_t request,
                                                              const Interruption& interruption) {
  ASSIGN_OR_RETURN(Fd descriptor, RequestDescriptor(connection_, request, interruption));
  return MapByDescriptor(device, std::move(descriptor), static_cast<int64_t>(allocation.size()),
                         readonly);
}

bool MappingCache::UnmapUnwanted(bool all, bool is_gpu_busy) {
  for (const auto& [allocation, urgent] : connection_->TakeUnmapRequests()) {
    unwanted_[allocation] |= urgent;
  }
  if (all) {
    MutexLock lock(&mutex_);
    for (const auto& [allocation, mapping] : mappings_) unwanted_.emplace(allocation, false);
  }
  absl::erase_if(unwanted_, [&](const auto& entry) {
    return TryUnmap(entry.first, entry.second, all, is_gpu_busy);
  });
  return !unwanted_.empty();
}

bool MappingCache::TryUnmap(uint64_t allocation, bool urgent, bool all, bool is_gpu_busy) {
  mutex_.Lock();
  const auto found = mappings_.find(allocation);
  const Device device = found != mappings_.end() ? found->second.device : Device::Cpu();
  const bool may_wait = !urgent && found != mappings_.end() && found->second.is_slow_to_unmap();
  mutex_.Unlock();
  v1::SessionMessage message;
  if (may_wait && !all && StreamsNamed() != streams_named_before_) {
    message.set_kept(allocation);
    connection_->Send(message);
    return true;
  }
  if (may_wait && (is_gpu_busy || !LooksIdle(device.index()))) return false;
  mutex_.Lock();
  auto mapping = mappings_.extract(allocation);
  mutex_.Unlock();
  mapping = {};  // A view that is still alive has its own share.
  if (device.is_gpu()) --gpu_mappings_;
  message.set_unmapped(allocation);
  connection_->Send(message);
  return true;
}

}  // namespace bufsrv::internal
