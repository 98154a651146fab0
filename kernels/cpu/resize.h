// Runs a resize on the CPU.
#ifndef BUFSRV_KERNELS_CPU_RESIZE_H_
#define BUFSRV_KERNELS_CPU_RESIZE_H_

#include "kernels/plan/resize_job.h"

namespace bufsrv::kernels {

// Returns when the resize is done, with several threads if it is large. The images and the canvas
// may have any alignment, and must not overlap.
void ResizeOnCpu(const ResizeJob& job);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_RESIZE_H_
