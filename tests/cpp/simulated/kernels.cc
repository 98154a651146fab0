// Linked before the kernels' library, these take the place of its .cu files.
#include <algorithm>

#include "kernels/gpu/launch.h"
#include "tests/cpp/emulator.h"
#include "tests/cpp/simulated/gpu.h"

namespace bufsrv::kernels {
namespace {

template <typename Params>
cudaError_t StartEmulated(const Params& params, const Launch& launch, cudaStream_t stream) {
  return static_cast<cudaError_t>(
      test::simulated::StartKernel(stream, [=] { test::Emulate(params, launch); }));
}

}  // namespace

cudaError_t Start(const BatchParams& params, const Launch& launch, cudaStream_t stream) {
  return StartEmulated(params, launch, stream);
}
cudaError_t Start(const ElementParams& params, const Launch& launch, cudaStream_t stream) {
  return StartEmulated(params, launch, stream);
}
cudaError_t Start(const ResizeParams& params, const Launch& launch, cudaStream_t stream) {
  return StartEmulated(params, launch, stream);
}
cudaError_t Start(const RowParams& params, const Launch& launch, cudaStream_t stream) {
  return StartEmulated(params, launch, stream);
}
cudaError_t Start(const ScatterParams& params, const Launch& launch, cudaStream_t stream) {
  return StartEmulated(params, launch, stream);
}
cudaError_t Start(const TileParams& params, const Launch& launch, cudaStream_t stream) {
  return StartEmulated(params, launch, stream);
}
cudaError_t Start(const ParcelParams& params, const Launch& launch, cudaStream_t stream) {
  return static_cast<cudaError_t>(test::simulated::StartKernel(
      stream, [=] { std::copy_n(params.words, launch.threads, params.dst); }));
}

}  // namespace bufsrv::kernels
