// Chooses the kernel class for a resize's parameters.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_KERNELS_H_
#define BUFSRV_KERNELS_GPU_RESIZE_KERNELS_H_

#include "kernels/gpu/resize/area_kernel.h"
#include "kernels/gpu/resize/strip_kernel.h"

namespace bufsrv::kernels {

// Calls `visit` with a null pointer to that class.
template <typename Visit>
void WithResizeKernel(const ResizeParams& params, Visit visit) {
  const auto with_reader = [&]<typename Reader>(Reader* /*type*/) {
    if (params.scene.filter == Filter::kBicubic) {
      return visit(static_cast<StripKernel<Reader, 4>*>(nullptr));
    }
    visit(static_cast<StripKernel<Reader, 2>*>(nullptr));
  };
  switch (params.route) {
    case ResizeRoute::kPlanes:
      return with_reader(static_cast<ByteReader<1>*>(nullptr));
    case ResizeRoute::kTriples:
      return with_reader(static_cast<ByteReader<3>*>(nullptr));
    case ResizeRoute::kQuads:
      return with_reader(static_cast<ByteReader<4>*>(nullptr));
    case ResizeRoute::kNv12:
      return with_reader(static_cast<Nv12Reader*>(nullptr));
    case ResizeRoute::kDirect:
      return with_reader(static_cast<DirectReader*>(nullptr));
    case ResizeRoute::kArea:
      return visit(static_cast<AreaKernel*>(nullptr));
  }
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_KERNELS_H_
