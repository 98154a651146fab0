// Makes a CUDA kernel of a kernel class.
#ifndef BUFSRV_KERNELS_GPU_LAUNCH_CUH_
#define BUFSRV_KERNELS_GPU_LAUNCH_CUH_

#include "kernels/gpu/launch.h"
#include "kernels/gpu/parts.h"

namespace bufsrv::kernels {

// At most 64 registers a thread, so that 1,024 threads fit on a multiprocessor.
template <typename Kernel>
__global__ void __launch_bounds__(kMaxThreads, 4)
    Convert(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ uint4 shared[];
  const Thread thread = {threadIdx.x, blockDim.x, blockIdx.x, blockIdx.y,
                         reinterpret_cast<std::byte*>(shared)};
  Kernel kernel;
  kernel.Prepare(params, thread);
  if (Kernel::NeedsBarrier(params)) __syncthreads();
  kernel.Finish(params, thread);
}

template <typename Params>
cudaError_t StartFunction(void (*function)(Params), const Params& params, const Launch& launch,
                          cudaStream_t stream) {
  static_assert(sizeof(Params) <= 4096, "driver 525 takes no more");
  if (launch.shared_bytes > kUnaskedSharedBytes) {
    const cudaError_t result = cudaFuncSetAttribute(
        function, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
    if (result != cudaSuccess) return result;
  }
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernel(function, dim3(launch.blocks, launch.items), launch.threads, arguments,
                          launch.shared_bytes, stream);
}

template <typename Kernel>
cudaError_t StartKernel(const typename Kernel::Params& params, const Launch& launch,
                        cudaStream_t stream) {
  return StartFunction(Convert<Kernel>, params, launch, stream);
}

// Starts the version of `Kernel` for the cast's element sizes.
template <template <int, int, bool> class Kernel, typename Params>
cudaError_t StartSized(const Params& params, const Launch& launch, cudaStream_t stream) {
  cudaError_t result = cudaSuccess;
  WithKernel<Kernel>(params.common.cast, [&]<typename Sized>(Sized* /*version*/) {
    result = StartKernel<Sized>(params, launch, stream);
  });
  return result;
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_LAUNCH_CUH_
