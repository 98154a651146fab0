#include "kernels/gpu/batch_kernel.h"

#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {

cudaError_t Start(const BatchParams& params, const Launch& launch, cudaStream_t stream) {
  return StartKernel<BatchKernel>(params, launch, stream);
}

}  // namespace bufsrv::kernels
