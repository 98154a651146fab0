// Checks a resize, and reduces it to a Scene. Every refusal of a resize comes from here.
#ifndef BUFSRV_KERNELS_PLAN_RESIZE_JOB_H_
#define BUFSRV_KERNELS_PLAN_RESIZE_JOB_H_

#include <vector>

#include "kernels/plan/scene.h"
#include "kernels/resize.h"

namespace bufsrv::kernels {

// The limits on a source or a result. They keep every count in a kernel below 2^31.
inline constexpr int64_t kMaxImageSide = 1 << 20;
inline constexpr int64_t kMaxImagePixels = 1 << 30;
inline constexpr int64_t kMaxImages = 1 << 20;

struct ResizeJob {
  // The scene's boxes and sources are null, for the caller to set.
  static absl::StatusOr<ResizeJob> Make(const ResizeInput& input, const Operand& out,
                                        const Resizing& how);

  Placement Place(int64_t index) const { return scene.Place(pictures.data(), index); }

  Scene scene = {};
  std::vector<Picture> pictures;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_PLAN_RESIZE_JOB_H_
