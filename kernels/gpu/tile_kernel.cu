#include "kernels/gpu/tile_kernel.h"

#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {

cudaError_t Start(const TileParams& params, const Launch& launch, cudaStream_t stream) {
  return StartSized<TileKernel>(params, launch, stream);
}

}  // namespace bufsrv::kernels
