// Runs a resize within one GPU, whose context must be current.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_RUN_H_
#define BUFSRV_KERNELS_GPU_RESIZE_RUN_H_

#include "kernels/gpu/resize/plan.h"
#include "kernels/gpu/run.h"

namespace bufsrv::kernels {

absl::StatusOr<GpuSize> SizeOf(int gpu);

// Which of a job's arrays are in host memory.
struct OnHost {
  bool boxes = false;
  bool sources = false;
};

// Queues the resize, and does not wait for it. The job must suit PlanResize(), and not be empty.
// Arrays on the host have been read when this returns, even during a graph capture.
absl::Status EnqueueResize(const Queue& queue, const ResizeJob& job, OnHost on_host);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_RUN_H_
