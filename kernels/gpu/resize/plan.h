// Picks the kernel for a resize, and works out its parameters.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_PLAN_H_
#define BUFSRV_KERNELS_GPU_RESIZE_PLAN_H_

#include "kernels/gpu/resize/params.h"
#include "kernels/plan/resize_job.h"

namespace bufsrv::kernels {

// What the planner needs to know about a GPU.
struct GpuSize {
  int multiprocessors;
  int shared_bytes;  // of each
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
ResizePlan PlanResize(const ResizeJob& job, bool sees_boxes, GpuSize gpu);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_PLAN_H_
