#include "kernels/gpu/scatter/kernel.h"

#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {
namespace {

// Unlike Resize(), this keeps no state in registers across steps, since some versions would spill.
template <typename Kernel>
__global__ void __launch_bounds__(kMaxScatterThreads, 3)
    Scatter(const __grid_constant__ ScatterParams params) {
  extern __shared__ uint4 shared[];
  const Thread thread = {threadIdx.x, blockDim.x, blockIdx.x, blockIdx.y,
                         reinterpret_cast<std::byte*>(shared)};
  Kernel kernel;
  const int steps = kernel.Prepare(params, thread);
  if (steps == 0) return;
  BUFSRV_UNROLL
  for (int step = 0; step < steps; ++step) {
    __syncthreads();
    kernel.Step(params, thread, step);
  }
}

}  // namespace

cudaError_t Start(const ScatterParams& params, const Launch& launch, cudaStream_t stream) {
  cudaError_t result = cudaSuccess;
  WithKernel<ScatterKernel>(params.common.cast, [&]<typename Sized>(Sized* /*version*/) {
    result = StartFunction(Scatter<Sized>, params, launch, stream);
  });
  return result;
}

}  // namespace bufsrv::kernels
