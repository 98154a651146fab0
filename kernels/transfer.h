// Conversions between two devices. Data crosses in the narrower of the two types. Each call
// returns when the work is done.
#ifndef BUFSRV_KERNELS_TRANSFER_H_
#define BUFSRV_KERNELS_TRANSFER_H_

#include "absl/status/status.h"
#include "kernels/problem.h"

namespace bufsrv::kernels {

absl::Status HostToGpu(Problem problem, int gpu);
absl::Status GpuToHost(Problem problem, int gpu);
absl::Status GpuToGpu(Problem problem, int from_gpu, int to_gpu);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_TRANSFER_H_
