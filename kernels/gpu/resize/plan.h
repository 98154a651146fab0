// Picks the kernel for a resize, and works out its parameters.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_PLAN_H_
#define BUFSRV_KERNELS_GPU_RESIZE_PLAN_H_

#include "kernels/gpu/resize/params.h"
#include "kernels/plan/resize_job.h"

namespace bufsrv::kernels {

// Measured with bench/resize_tuning.cc, which can override each.
struct ResizeTuning {
  int most_threads = 128;
  int stage_bytes = 64;  // for each thread, unless kRowsAtOnce rows need more
  int stages = 2;        // 2 or 3
  int warps = 64;        // for each multiprocessor: bands are cut until there are as many
  int band_turns = 160;  // the most source rows that a band should read
  ResizeRoute first_route = ResizeRoute::kPlanes;  // those before it are not tried
};

struct ResizePlan {
  ResizeParams params;
  Launch launch;  // `items` is for the caller to set
};

// Whether the kernels can store a result of that layout, if it is aligned.
bool IsCanvas(const Layout& out);

// The job's result must be one that IsCanvas(), and its images aligned. If
// `sees_boxes`, the host may read its boxes and sources; otherwise the plan suits any values. The
// caller sets `params.pictures` if there are more than kInlinePictures.
ResizePlan PlanResize(const ResizeJob& job, bool sees_boxes, int multiprocessors,
                      const ResizeTuning& tuning = {});

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_PLAN_H_
