// The first half of planning, which the CPU and the GPU share: it reduces a Problem to the fewest
// nested loops.
#ifndef BUFSRV_KERNELS_PLAN_LOOP_H_
#define BUFSRV_KERNELS_PLAN_LOOP_H_

#include "kernels/plan/problem.h"

namespace bufsrv::kernels {

// Dimensions go from the outermost to the innermost in the destination, whose strides are all
// positive. There is at least one.
//
// An element's *position* is its rank in that order. The table of scales and offsets is looked up
// by position and not by index, so that a per-channel scale never keeps two dimensions from
// merging.
struct Loop {
  const std::byte* src;
  std::byte* dst;
  Cast cast;
  DimList dims;
  AffineTable table;  // position p takes table[p / repeat % table.size()]
  int64_t repeat;
};

// Sorts and merges the dimensions of `problem`, which must not be empty. `shifts` is the OR of any
// byte offsets that will later be added to its pointers, so that their alignment is allowed for.
Loop MakeLoop(Problem problem, int64_t shifts = 0);

// A dimension of a loop, with the distance between its positions.
struct Axis {
  Dim dim;
  int64_t position;
};
using Axes = absl::InlinedVector<Axis, 6>;
inline constexpr Axis kNoAxis = {{1, 0, 0}, 0};

// Returns the loop's axes, the innermost first.
Axes AxesOf(const Loop& loop);
// The axis with the shortest stride in the source, or end().
Axes::iterator NearestInSource(Axes& axes);
// Removes an axis and returns it. For end(), returns kNoAxis.
Axis Take(Axes& axes, Axes::iterator axis);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_PLAN_LOOP_H_
