// What the planner tells the scatter kernel. Each side of the array spans less than 2^31 bytes.
#ifndef BUFSRV_KERNELS_GPU_SCATTER_PARAMS_H_
#define BUFSRV_KERNELS_GPU_SCATTER_PARAMS_H_

#include "kernels/gpu/params.h"

namespace bufsrv::kernels {

inline constexpr int kMaxScatterThreads = 320;

// How the kernel handles elements of `from` bytes that become `to` bytes.
struct ScatterSizes {
  BUFSRV_INLINE constexpr ScatterSizes(int from, int to, bool bits)
      : from(from),
        to(to),
        held(Min(from, to)),
        widening(to / held),
        per_load(from < 4 ? 4 / from : 1),
        lines(from == 8 ? 8 : 16),
        batch(bits || to > from ? lines : lines / per_load) {}

  int from;
  int to;
  int held;  // the size of an element in shared memory
  int widening;
  int per_load;  // narrow elements are read a word at a time
  int lines;     // that a thread reads before it waits for any
  int batch;     // how many of those it converts and stores together
};

// Splits an index into digits, the innermost first, and adds up their strides. The last digit takes
// all that is left of the index.
struct Digits {
  static constexpr int kMost = 7;
  struct Digit {
    Divider size;
    int32_t stride;
  };

  void Append(int64_t size, int64_t stride) {
    digits[rank++] = {Divider(size), static_cast<int32_t>(stride)};
  }

  BUFSRV_INLINE int32_t Offset(uint32_t index) const {
    int32_t offset = 0;
    BUFSRV_ROLLED
    for (int i = 0; i + 1 < rank; ++i) {
      offset += digits[i].stride * static_cast<int32_t>(digits[i].size.Split(index));
    }
    return rank == 0 ? 0 : offset + digits[rank - 1].stride * static_cast<int32_t>(index);
  }

  int rank;
  Digit digits[kMost];
};

// Axes that continue each other on one side, taken as one and cut into tiles.
struct Chain {
  // The indices that a tile shares with the tile before it, so that it can write whole sectors.
  BUFSRV_INLINE uint32_t margin() const { return count - step; }
  uint32_t tiles() const { return CeilDiv(size - count, step) + 1; }

  uint32_t size;
  uint32_t count;  // that a tile reads; the last tile moves back, so that it is full too
  uint32_t step;   // from a tile to the next
};

// Where a tile starts in each chain, and where it reads from, which is earlier if it moved back.
struct Corner {
  uint32_t own_along;
  uint32_t own_across;
  uint32_t first_along;
  uint32_t first_across;
};

// The bytes by which a load's word is rotated; see ScatterParams::turn_mask.
BUFSRV_INLINE uint32_t ScatterTurn(uint32_t mask, uint32_t load) { return load / 8 & mask; }

// A tile is read as *lines*, which are contiguous in the source, and written as *runs*, which are
// contiguous in the destination. It has all of some axes, and a range each of two chains. The chain
// `along` is the outer part of its runs, and `across` that of its lines.
struct ScatterParams {
  Common common;
  Chain along;
  Chain across;
  TileOrder order;

  uint32_t line_length;  // in elements
  Divider line_loads;
  uint32_t line_step;   // the bytes of a line's whole axes
  bool lines_straddle;  // some start within a word
  // Each line is one element of every run, so a thread's lines make a vector of each. In shared
  // memory, the runs then go by their place in a load first.
  bool is_transposition;
  // Otherwise elements are stored one by one. To spread them over the banks, every eighth load's
  // word is rotated by one more byte, within this mask.
  uint32_t turn_mask;
  Digits line_shared;  // from an element's place in its line to bytes of shared memory

  // A line's index has three parts: a piece, other axes, and the chain `along`. An axis of the runs
  // that is too long for a line is read in pieces, the last of which overlaps the one before it.
  uint32_t lines;  // a multiple of ScatterSizes::lines; those to spare read some line again
  Divider pieces;
  uint32_t piece_length;
  uint32_t last_piece;  // where that starts
  uint32_t piece_dst;
  Divider others;
  Digits others_src;
  Digits others_dst;
  uint32_t along_step;  // how much of the chain each line has
  Digits along_src;
  uint32_t along_dst;

  uint32_t runs_per_across;
  Digits run_dst;
  uint32_t run_pitch;   // in shared memory
  Divider run_vectors;  // the most that a run's whole sectors have
  bool is_aligned;      // every run is made of whole sectors

  // Offsets in shared memory. Except in a transposition, a table of the places of a line's elements
  // comes first.
  uint32_t line_table;
  uint32_t run_table;
  uint32_t tile;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_SCATTER_PARAMS_H_
