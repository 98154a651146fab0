// Writes bytes that came in the kernel's own parameters to device memory.
#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {
namespace {

__global__ void Unwrap(const __grid_constant__ ParcelParams params) {
  params.dst[threadIdx.x] = params.words[threadIdx.x];
}

}  // namespace

cudaError_t Start(const ParcelParams& params, const Launch& launch, cudaStream_t stream) {
  return StartFunction(Unwrap, params, launch, stream);
}

}  // namespace bufsrv::kernels
