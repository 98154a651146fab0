// Plans the scatter kernel.
#ifndef BUFSRV_KERNELS_GPU_SCATTER_PLAN_H_
#define BUFSRV_KERNELS_GPU_SCATTER_PLAN_H_

#include "kernels/gpu/plan.h"
#include "kernels/gpu/work.h"

namespace bufsrv::kernels {

// Makes `plan` one for the scatter kernel, if that can do the work at a lower Cost() than
// `cost_to_beat`. Otherwise leaves it alone.
void PlanScatter(const Work& work, const Tuning& tuning, double cost_to_beat, Plan& plan);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_SCATTER_PLAN_H_
