// The model by which the planner compares plans for the tile and scatter kernels.
#ifndef BUFSRV_KERNELS_GPU_COST_MODEL_H_
#define BUFSRV_KERNELS_GPU_COST_MODEL_H_

#include <cmath>

namespace bufsrv::kernels {

// The estimated time for one element, as the bytes that a plain copy would move in that time.
struct Cost {
  double Total() const { return std::sqrt(memory * memory + instructions * instructions); }

  double memory;        // if memory were the only limit
  double instructions;  // if instructions were
};

// Fitted on an H200; bench/fit_costs.cc fits them again. It relies on each part of a Cost being
// linear in the factors. A *line* is contiguous in the source, and a *run* in the destination.
struct CostFactors {
  // The tile kernel's memory cost.
  double tile_read = 0.92;              // per byte read
  double tile_unaligned_line = 26;      // per line, if lines start within cache lines
  double tile_write = 1.09;             // per byte written
  double tile_unaligned_write = 0.054;  // more per byte, if runs start within cache lines
  double tile_wide_write = 0.073;       // more per byte, in a transposition with many runs
  double tile_run = 14;                 // per run of a tile
  double tile_shared_sector_run = 133;  // in place of that, if tiles write to the same sectors
  double tile_small_l1 = 0.05;          // per byte moved, if shared memory leaves L1 too small
  // The tile kernel's instruction cost.
  double tile_element = 0.29;         // per element
  double tile_cast = 0.28;            // more per element that is cast
  double tile_cast_64 = 1.49;         // in place of that, if either type has 64 bits
  double tile_conflict = 0.127;       // more per element, for each bank conflict that is not hidden
  double tile_many_channels = 0.45;   // more per element, with over four channels
  double tile_unaligned_byte = 0.49;  // more per element, in a transposition to unaligned bytes
  double tile_latency = 50400;        // per tile, shared by the blocks on a multiprocessor
  double tile_padded_ends = 387;      // per unaligned run, divided by the size of an element
  double tile_unpadded_ends = 638;    // in place of that, without TileParams::pads_runs

  // The scatter kernel's memory cost.
  double scatter_read = 0.69;          // per byte of the source
  double scatter_fetch = 0.12;         // per byte read, counting twice where tiles overlap
  double scatter_line = 13;            // per line of whole sectors
  double scatter_unaligned_line = 27;  // per other line
  double scatter_write = 0.785;        // per byte written
  double scatter_run = 15;             // per run of a tile
  double scatter_unaligned_run = 23;   // more per run, unless all runs are whole sectors
  double scatter_partial_sector = 87;  // more per run that ends within a sector
  double scatter_small_l1 = 0.2;       // per byte moved, if shared memory leaves L1 too small
  double scatter_tile_size = 4e-7;     // per byte moved, for each byte that its tile moves
  // The scatter kernel's instruction cost.
  double scatter_element = 0.32;       // per element read
  double scatter_straddle = 0.59;      // per load, if lines start within words
  double scatter_single_store = 0.03;  // per element that goes to shared memory on its own
  double scatter_conflict = 0.22;      // more per such element, times the bank conflicts' degree
  double scatter_short_line = 0.23;    // more per such element, for each further line in a warp
  double scatter_latency = 32700;      // per round of loads, shared as tile_latency is
  double scatter_store = 0.72;         // per byte written
  double scatter_cast = 0.23;          // per element that is cast
  double scatter_cast_64 = 0.92;       // in place of that, if either type has 64 bits
};

// Rules of thumb, which are not fitted. These three are multiples of a plain copy's cost.
inline constexpr double kWideningRowsCost = 1.2;  // the row kernel's, if it widens several rows
inline constexpr double kFallbackCost = 3;        // where neither long rows nor tiles suit
inline constexpr double kGoodEnoughCost = 1.1;    // below it, estimates are too rough to compare
// The lowest of many estimates tends to be too low, so a scatter plan must cost less than this
// share of the other kernel's.
inline constexpr double kScatterMargin = 0.97;

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_COST_MODEL_H_
