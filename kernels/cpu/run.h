// Runs conversions on the CPU.
#ifndef BUFSRV_KERNELS_CPU_RUN_H_
#define BUFSRV_KERNELS_CPU_RUN_H_

#include "kernels/plan/problem.h"

namespace bufsrv::kernels {

// Both return when the conversion is done. The source and the destination must not overlap, unless
// each element is converted in place.
void RunOnThisThread(const Problem& problem);
void RunOnCpu(Problem problem);  // with several threads, if it is large

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_RUN_H_
