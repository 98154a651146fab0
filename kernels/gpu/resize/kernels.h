// Chooses the kernel class for a resize's parameters.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_KERNELS_H_
#define BUFSRV_KERNELS_GPU_RESIZE_KERNELS_H_

#include "kernels/gpu/resize/area_kernel.h"
#include "kernels/gpu/resize/strip_kernel.h"

namespace bufsrv::kernels {

template <int kTaps, typename Visit>
void WithResizeKernel(ResizeRoute route, Visit visit) {
  switch (route) {
    case ResizeRoute::kPlanes:
      return visit(static_cast<StripKernel<ByteReader<1>, kTaps>*>(nullptr));
    case ResizeRoute::kTriples:
      return visit(static_cast<StripKernel<ByteReader<3>, kTaps>*>(nullptr));
    case ResizeRoute::kQuads:
      return visit(static_cast<StripKernel<ByteReader<4>, kTaps>*>(nullptr));
    case ResizeRoute::kNv12:
      return visit(static_cast<StripKernel<Nv12Reader, kTaps>*>(nullptr));
    case ResizeRoute::kDirect:
      return visit(static_cast<StripKernel<DirectReader, kTaps>*>(nullptr));
    case ResizeRoute::kArea:
      return visit(static_cast<AreaKernel<kTaps>*>(nullptr));
  }
}

// Calls `visit` with a null pointer to that class.
template <typename Visit>
void WithResizeKernel(const ResizeParams& params, Visit visit) {
  params.scene.filter == Filter::kBicubic ? WithResizeKernel<4>(params.route, visit)
                                          : WithResizeKernel<2>(params.route, visit);
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_KERNELS_H_
