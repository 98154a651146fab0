// A loop as the GPU's planners see it.
#ifndef BUFSRV_KERNELS_GPU_WORK_H_
#define BUFSRV_KERNELS_GPU_WORK_H_

#include <cmath>

#include "absl/types/span.h"
#include "kernels/gpu/params.h"
#include "kernels/plan/loop.h"

namespace bufsrv::kernels {

struct Work {
  Cast cast;
  // The OR of every item's first address, which tells their alignment.
  int64_t src_bits;
  int64_t dst_bits;
  Axes axes;
  int64_t elements;
  size_t scales;  // the entries of its table
};

// The planners estimate the time for an element as the bytes that a plain copy would move in it.
// `memory` is what moving it would cost alone, and `instructions` what handling it would. Their
// factors are fitted to timings of bench/tuning.cc's random layouts; see docs/performance.md.
inline double Cost(double memory, double instructions) {
  return std::sqrt(memory * memory + instructions * instructions);
}

inline double Ratio(int64_t a, int64_t b) {
  return static_cast<double>(a) / static_cast<double>(b);
}

inline int64_t StrideBits(absl::Span<const Axis> axes, Side side) {
  int64_t bits = 0;
  for (const Axis& axis : axes) bits |= axis.dim.*side;
  return bits;
}

// Appends `axes` to `grid`, and returns the product of their sizes.
inline uint32_t FillGrid(absl::Span<const Axis> axes, Grid& grid) {
  uint32_t cells = 1;
  for (const auto& [dim, position] : axes) {
    grid.axes[grid.rank++] = {Divider(dim.size), static_cast<uint32_t>(position), dim.src, dim.dst};
    cells *= dim.size;
  }
  return cells;
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_WORK_H_
