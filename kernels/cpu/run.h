// Runs conversions and resizes on the CPU.
#ifndef BUFSRV_KERNELS_CPU_RUN_H_
#define BUFSRV_KERNELS_CPU_RUN_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/plan/problem.h"
#include "kernels/plan/resize_job.h"

namespace bufsrv::kernels {

// Both return when the conversion is done. The source and the destination must not overlap, unless
// each element is converted in place.
void RunOnThisThread(const Problem& problem);
void RunOnCpu(Problem problem);  // with several threads, if it is large
// The same for problems that are independent of each other. Small ones share the threads too.
void RunEachOnCpu(absl::Span<const Problem> problems);

// Runs a problem of a few megabytes with RunWithHelpers(). The destination must be dense, in the
// order of `dims`. The calling thread calls `send(begin, end)` for each finished range of bytes, in
// order, and stops at the first failure.
absl::Status FillAndSend(const Problem& problem,
                         absl::FunctionRef<absl::Status(int64_t, int64_t)> send);

// Returns when the resize is done, with several threads if it is large. The images and the canvas
// may have any alignment, and must not overlap.
void ResizeOnCpu(const ResizeJob& job);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_RUN_H_
