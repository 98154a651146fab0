// The second half of planning: picks a kernel for a loop, and works out its parameters.
#ifndef BUFSRV_KERNELS_GPU_PLAN_H_
#define BUFSRV_KERNELS_GPU_PLAN_H_

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "absl/types/span.h"
#include "kernels/gpu/cost_model.h"
#include "kernels/gpu/params.h"
#include "kernels/gpu/scatter/params.h"
#include "kernels/plan/loop.h"

namespace bufsrv::kernels {

// The wider side of one launch has at most this many bytes, which keeps its counts below 2^31.
inline constexpr int64_t kMaxLaunchBytes = int64_t{1} << 30;

// Lets tests and bench/fit_costs.cc steer the choice of a kernel.
struct Tuning {
  int scatter_bytes = 54 << 10;  // the most that a tile's elements take in shared memory
  int scatter_group = 16;
  // The scatter kernel is considered only where it might save the time of moving this many bytes,
  // which is about what planning for it takes.
  int64_t scatter_saving = 32 << 20;
  // Forces the scatter kernel where it can run, with the tiling of this rank: 0 costs the least.
  std::optional<int> scatter_rank = {};

  CostFactors factors = {};
  // If set, is called whenever the plan becomes one for the tile or the scatter kernel. Its
  // argument returns that plan's cost under any factors, and is valid only during the call.
  std::function<void(const std::function<Cost(const CostFactors&)>&)> on_estimate = {};
};

struct Plan {
  Common& common() {
    return std::visit([](auto& specific) -> Common& { return specific.common; }, params);
  }

  std::variant<ElementParams, RowParams, ScatterParams, TileParams> params;
  Launch launch;
  // If not empty, this goes to device memory, and Scaling::table points at it.
  std::vector<uint32_t> table;
};

// Picks the kernel for `problem`, and returns its parameters. Both sides of the problem must be
// aligned (Problem::IsAligned()), unless it is a plain copy.
//
// With `item_shifts`, the problem's first dimension is a stack: item i's source is item_shifts[i]
// bytes from `src`. The caller copies those to device memory, for Common::item_src.
Plan MakePlan(Problem problem, absl::Span<const int64_t> item_shifts = {},
              const Tuning& tuning = {});

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_PLAN_H_
