// Conversions between two devices. Data crosses in the narrower of the two types. Each call
// returns when the work is done.
#ifndef BUFSRV_KERNELS_GPU_TRANSFER_H_
#define BUFSRV_KERNELS_GPU_TRANSFER_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/plan/problem.h"

namespace bufsrv::kernels {

absl::Status HostToGpu(Problem problem, int gpu);
absl::Status GpuToHost(Problem problem, int gpu);
absl::Status GpuToGpu(Problem problem, int from_gpu, int to_gpu);

// Runs `count` conversions from the host to the GPU, through pinned memory. `stage(i, pinned)` must
// put the source of the i-th problem in `pinned` (a Lane's stage), dense and in the order of its
// dims, and return that problem. It may run on several threads at once.
absl::Status StagesToGpu(int64_t count, int gpu, int most_threads,
                         absl::FunctionRef<absl::StatusOr<Problem>(int64_t, std::byte*)> stage);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_TRANSFER_H_
