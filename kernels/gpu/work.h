// What the planners of the GPU's kernels share.
#ifndef BUFSRV_KERNELS_GPU_WORK_H_
#define BUFSRV_KERNELS_GPU_WORK_H_

#include "kernels/gpu/plan.h"

namespace bufsrv::kernels {

struct Work {
  Cast cast;
  // The OR of every item's first address, which tells their alignment.
  int64_t src_bits;
  int64_t dst_bits;
  Axes axes;
  int64_t elements;
  size_t scales;  // the number of entries in Loop::table
};

// Fills in `plan` for the tile kernel, and returns its Cost::Total(). The innermost axis of `work`
// must be contiguous in the destination. Returns nothing if the source is so sparse, or the array
// or its tiles so small, that tiling gains nothing.
std::optional<double> PlanTiles(const Work& work, const Tuning& tuning, Plan& plan);

// Replaces `plan` if the scatter kernel can do the work at a Cost::Total() below `cost_to_beat`.
void PlanScatter(const Work& work, const Tuning& tuning, double cost_to_beat, Plan& plan);

// A term of an estimate that counts only if `applies`.
inline double If(bool applies, double term) { return applies ? term : 0; }

// How blocks of one size share a multiprocessor of Hopper, on which the estimates were fitted.
class Occupancy {
 public:
  Occupancy(int64_t threads, int64_t shared_bytes)
      : bytes_(shared_bytes + kReservedSharedBytes),
        blocks_(BlocksAtOnce(threads, shared_bytes, kThreads, kBytes)) {}

  int64_t blocks() const { return blocks_; }  // that run at once
  // Whether the blocks' shared memory leaves L1 too small for the loads in flight.
  bool CrowdsOutL1() const { return blocks_ * bytes_ > kHarmlessBytes; }

 private:
  static constexpr int64_t kThreads = 1024;  // by registers
  static constexpr int64_t kBytes = 228 << 10;
  static constexpr int64_t kHarmlessBytes = 196 << 10;

  int64_t bytes_;
  int64_t blocks_;
};

inline double Ratio(auto a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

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
