#include "kernels/gpu/lane.h"

#include <map>
#include <vector>

#include "common/memory/cuda_driver.h"
#include "common/util/mutex.h"
#include "common/util/status.h"

namespace bufsrv::kernels {

absl::Status Lane::Run(int gpu, absl::FunctionRef<absl::Status(Lane&)> work) {
  static Mutex mutex;
  static auto* const idle = new std::map<int, std::vector<Lane*>>;

  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(gpu));
  Lane* lane = nullptr;
  {
    MutexLock lock(&mutex);
    if (std::vector<Lane*>& lanes = (*idle)[gpu]; !lanes.empty()) {
      lane = lanes.back();
      lanes.pop_back();
    }
  }
  if (lane == nullptr) {
    cudaStream_t stream = nullptr;
    RETURN_IF_ERROR(
        gpu::Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream"));
    lane = new Lane({gpu, stream});
  }
  absl::Status status = work(*lane);
  // After a failure too: the caller is about to let go of the arrays.
  status.Update(gpu::Check(cudaStreamSynchronize(lane->queue_.stream), "converting on the GPU"));
  MutexLock lock(&mutex);
  (*idle)[gpu].push_back(lane);
  return status;
}

absl::StatusOr<Lane::Stages> Lane::stages() {
  for (Stage& stage : stages_) {
    if (stage.pinned == nullptr) {
      void* pinned = nullptr;
      RETURN_IF_ERROR(gpu::Check(cudaMallocHost(&pinned, kStageBytes), "pinning host memory"));
      stage.pinned = static_cast<std::byte*>(pinned);
    }
    if (stage.crossed == nullptr) {
      RETURN_IF_ERROR(gpu::Check(cudaEventCreateWithFlags(&stage.crossed, cudaEventDisableTiming),
                                 "making an event"));
    }
  }
  return stages_;
}

}  // namespace bufsrv::kernels
