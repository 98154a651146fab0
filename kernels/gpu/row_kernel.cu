#include "kernels/gpu/row_kernel.h"

#include "kernels/gpu/launch.cuh"

namespace bufsrv::kernels {

cudaError_t Start(const RowParams& params, const Launch& launch, cudaStream_t stream) {
  if (params.flat) return StartSized<FlatKernel>(params, launch, stream);
  return StartSized<RowKernel>(params, launch, stream);
}

}  // namespace bufsrv::kernels
