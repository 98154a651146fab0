#include "kernels/gpu/element_kernel.h"

#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {

cudaError_t Start(const ElementParams& params, const Launch& launch, cudaStream_t stream) {
  return StartKernel<ElementKernel>(params, launch, stream);
}

}  // namespace bufsrv::kernels
