#include "kernels/gpu/resize/kernels.h"

#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {
namespace {

template <typename Kernel>
__global__ void __launch_bounds__(kMaxThreads, Kernel::kBlocksAtOnce)
    Resize(const __grid_constant__ ResizeParams params) {
  extern __shared__ uint4 shared[];
  const Thread thread = {Kept(threadIdx.x), Kept(blockDim.x), blockIdx.x, blockIdx.y,
                         reinterpret_cast<std::byte*>(shared)};
  Kernel kernel;
  const int steps = kernel.Prepare(params, thread);
  if (steps == 0) return;
  // The first step is peeled off, so that its state takes no registers in the loop.
  __syncthreads();
  kernel.Step(params, thread, 0);
  BUFSRV_ROLLED
  for (int step = 1; step < steps; ++step) {
    __builtin_assume(step > 0);
    __syncthreads();
    kernel.Step(params, thread, step);
  }
}

}  // namespace

cudaError_t Start(const ResizeParams& params, const Launch& launch, cudaStream_t stream) {
  cudaError_t result = cudaSuccess;
  WithResizeKernel(params, [&]<typename Kernel>(Kernel* /*type*/) {
    result = StartFunction(Resize<Kernel>, params, launch, stream);
  });
  return result;
}

}  // namespace bufsrv::kernels
