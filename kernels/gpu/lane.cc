#include "kernels/gpu/lane.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <map>
#include <vector>

#include "common/memory/cuda_driver.h"
#include "common/util/mutex.h"
#include "common/util/status.h"

namespace bufsrv::kernels {
namespace {

// Allocates pinned memory that is never freed. cudaMallocHost would fault the pages in under the
// driver's lock, which blocks the other lanes' allocations and copies.
absl::StatusOr<std::byte*> AllocatePinned(int64_t bytes) {
  void* const data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return SystemError(errno, "making host memory");
  madvise(data, bytes, MADV_DONTFORK);  // or a fork could move our pages from under the GPU
  madvise(data, bytes, MADV_HUGEPAGE);
  std::memset(data, 0, bytes);
  absl::Status status =
      gpu::Check(cudaHostRegister(data, bytes, cudaHostRegisterDefault), "pinning host memory");
  if (status.ok()) return static_cast<std::byte*>(data);
  munmap(data, bytes);
  return status;
}

// Objects that nobody is using, by kind. Thread-safe.
template <typename Kind, typename T>
class IdlePool {
 public:
  // Returns the one that was used last, or null if there is none.
  T* Take(const Kind& kind) {
    MutexLock lock(&mutex_);
    std::vector<T*>& idle = idle_[kind];
    if (idle.empty()) return nullptr;
    T* const taken = idle.back();
    idle.pop_back();
    return taken;
  }

  void Return(const Kind& kind, T* object) {
    MutexLock lock(&mutex_);
    idle_[kind].push_back(object);
  }

 private:
  Mutex mutex_;
  std::map<Kind, std::vector<T*>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::Status Lane::Run(int gpu, absl::FunctionRef<absl::Status(Lane&)> work) {
  static auto* const idle = new IdlePool<int, Lane>;

  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(gpu));
  Lane* lane = idle->Take(gpu);
  if (lane == nullptr) {
    cudaStream_t stream = nullptr;
    RETURN_IF_ERROR(
        gpu::Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream"));
    lane = new Lane({gpu, stream});
  }
  absl::Status status = work(*lane);
  // Synchronize after a failure too, since the caller may then free the arrays.
  status.Update(gpu::Check(cudaStreamSynchronize(lane->queue_.stream), "converting on the GPU"));
  idle->Return(gpu, lane);
  return status;
}

absl::Status Lane::RunWithLargeStage(int gpu, int64_t bytes,
                                     absl::FunctionRef<absl::Status(Lane&, std::byte*)> work) {
  static auto* const idle = new IdlePool<std::pair<int, int64_t>, std::byte>;

  const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kStageBytes)));
  std::byte* pinned = idle->Take({gpu, size});
  absl::Status status = Run(gpu, [&](Lane& lane) -> absl::Status {
    if (pinned == nullptr) {
      ASSIGN_OR_RETURN(pinned, AllocatePinned(size));
    }
    return work(lane, pinned);
  });
  if (pinned != nullptr) idle->Return({gpu, size}, pinned);
  return status;
}

absl::StatusOr<Lane::Stages> Lane::stages() {
  if (stages_[0].pinned == nullptr) {
    ASSIGN_OR_RETURN(stages_[0].pinned, AllocatePinned(2 * kStageBytes));
    stages_[1].pinned = stages_[0].pinned + kStageBytes;
  }
  for (Stage& stage : stages_) {
    if (stage.copied == nullptr) {
      RETURN_IF_ERROR(gpu::Check(cudaEventCreateWithFlags(&stage.copied, cudaEventDisableTiming),
                                 "making an event"));
    }
  }
  return stages_;
}

}  // namespace bufsrv::kernels
