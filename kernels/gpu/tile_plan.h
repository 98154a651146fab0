// Plans the tile kernel.
#ifndef BUFSRV_KERNELS_GPU_TILE_PLAN_H_
#define BUFSRV_KERNELS_GPU_TILE_PLAN_H_

#include "kernels/gpu/plan.h"
#include "kernels/gpu/work.h"

namespace bufsrv::kernels {

// Fills in `plan` for the tile kernel, and returns its Cost(). The innermost axis of `work` must be
// contiguous in the destination. Returns nothing if the source is so sparse, or the tiles so small,
// that tiling gains nothing.
std::optional<double> PlanTiles(const Work& work, const Tuning& tuning, Plan& plan);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_TILE_PLAN_H_
