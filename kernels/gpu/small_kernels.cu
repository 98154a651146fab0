// The kernels that have one version each. Those with many have files of their own, which compile
// in parallel.
#include "kernels/gpu/batch_kernel.h"
#include "kernels/gpu/element_kernel.h"
#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {
namespace {

// Writes bytes that came in the kernel's own parameters to device memory.
__global__ void Unwrap(const __grid_constant__ ParcelParams params) {
  params.dst[threadIdx.x] = params.words[threadIdx.x];
}

}  // namespace

cudaError_t Start(const ParcelParams& params, const Launch& launch, cudaStream_t stream) {
  return StartFunction(Unwrap, params, launch, stream);
}

cudaError_t Start(const BatchParams& params, const Launch& launch, cudaStream_t stream) {
  return StartKernel<BatchKernel>(params, launch, stream);
}

cudaError_t Start(const ElementParams& params, const Launch& launch, cudaStream_t stream) {
  return StartKernel<ElementKernel>(params, launch, stream);
}

}  // namespace bufsrv::kernels
