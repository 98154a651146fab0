// Queues a kernel on a stream of the current context.
#ifndef BUFSRV_KERNELS_GPU_LAUNCH_H_
#define BUFSRV_KERNELS_GPU_LAUNCH_H_

#include <cuda_runtime_api.h>

#include "kernels/gpu/params.h"

namespace bufsrv::kernels {

struct BatchParams;
struct ResizeParams;
struct ScatterParams;

cudaError_t Start(const BatchParams& params, const Launch& launch, cudaStream_t stream);
cudaError_t Start(const ElementParams& params, const Launch& launch, cudaStream_t stream);
cudaError_t Start(const ParcelParams& params, const Launch& launch, cudaStream_t stream);
cudaError_t Start(const ResizeParams& params, const Launch& launch, cudaStream_t stream);
cudaError_t Start(const RowParams& params, const Launch& launch, cudaStream_t stream);
cudaError_t Start(const ScatterParams& params, const Launch& launch, cudaStream_t stream);
cudaError_t Start(const TileParams& params, const Launch& launch, cudaStream_t stream);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_LAUNCH_H_
