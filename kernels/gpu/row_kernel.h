// Rows that are contiguous on both sides, at any alignment: casts, crops, and permutations that
// keep the last axis.
//
// Vectors are cut where the destination is aligned. If the source is then not, a thread reads the
// two aligned vectors around its elements and shifts them into place.
#ifndef BUFSRV_KERNELS_GPU_ROW_KERNEL_H_
#define BUFSRV_KERNELS_GPU_ROW_KERNEL_H_

#include "kernels/gpu/convert.h"

namespace bufsrv::kernels {

// The wider side moves in full vectors, so that a warp's accesses are adjacent on both.
BUFSRV_INLINE constexpr int RowVectorElements(int from, int to) {
  return kVectorBytes / Max(from, to);
}

// How many vectors a thread loads at once: all that fit in registers, to hide memory latency.
BUFSRV_INLINE constexpr int RowVectorsPerThread(int from, int to, bool flat) {
  return (flat ? Max(from, to) > 1 : from < to && to >= 4) ? 4 : 2;
}

template <int kFrom, int kTo, bool kBits, bool kFlat>
class BasicRowKernel {
 public:
  using Params = RowParams;

  static BUFSRV_INLINE bool NeedsBarrier(const Params& params) {
    return !kBits && SharesTable(params.common.scaling);
  }

  BUFSRV_INLINE void Prepare(const Params& params, const Thread& thread) {
    if (!kBits) ShareTable(params.common.scaling, thread);
  }

  BUFSRV_INLINE void Finish(const Params& params, const Thread& thread) {
    const Place origin = Origin(params.common, thread);
    Place places[kVectors];
    int firsts[kVectors];
    Source sources[kVectors] = {};
    if constexpr (kFlat) {
      LoadFlat(params, thread, origin, places, firsts, sources);
    } else {
      Find(params, thread, origin, places, firsts);
      Load(params, Readable(params.common, origin), places, firsts, sources);
    }
    Register<kFrom> in[kVectors * kElements];
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) sources[i].template Unpack<kFrom>(in + i * kElements);
    Register<kTo> out[kVectors * kElements];
    const auto scaler_of = [&](int i) {
      return Scaler(params.common.scaling, thread, places[i].position - firsts[i]);
    };
    CastGroups<kFrom, kTo, kBits, kVectors, kElements>(params.common, places, scaler_of, in, out);
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      // The compiler does not see that packing undoes unpacking.
      if (kBits && IsWithinRow(firsts[i], kElements, params.length)) {
        StoreGlobal(places[i].dst, sources[i]);
        continue;
      }
      StoreWithinRow<kElements, kTo>(places[i].dst, out + i * kElements, firsts[i], params.length);
    }
  }

 private:
  static constexpr int kElements = RowVectorElements(kFrom, kTo);
  static constexpr int kVectors = RowVectorsPerThread(kFrom, kTo, kFlat);
  static constexpr int kSourceBytes = kElements * kFrom;
  using Source = Vector<kSourceBytes>;

  static BUFSRV_INLINE uint32_t IndexOf(const Thread& thread, int vector) {
    return (thread.block * kVectors + vector) * thread.count + thread.index;
  }

  static BUFSRV_INLINE void LoadFlat(const Params& params, const Thread& thread,
                                     const Place& origin, Place* places, int* firsts,
                                     Source* sources) {
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t first = IndexOf(thread, i) * kElements;
      firsts[i] = static_cast<int>(first);
      places[i] = {origin.src + size_t{first} * kFrom, origin.dst + size_t{first} * kTo, first};
      if (first + kElements <= params.length) sources[i] = LoadGlobal<Source>(places[i].src);
    }
    if (thread.block + 1 < params.blocks) return;
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (places[i].position + kElements <= params.length) continue;
      sources[i] = LoadEdge<kSourceBytes>(places[i].src, Readable(params.common, origin));
    }
  }

  // All the loads start before any is used.
  static BUFSRV_INLINE void Load(const Params& params, const Readable& readable,
                                 const Place* places, const int* firsts, Source* low) {
    Source high[kVectors] = {};
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (firsts[i] >= static_cast<int>(params.length)) continue;
      const uint32_t skip = LowBits(places[i].src) % kSourceBytes;
      const std::byte* aligned = places[i].src - skip;
      if (readable.Covers(aligned, 2 * kSourceBytes)) {
        low[i] = LoadGlobal<Source>(aligned);
        if (skip != 0) high[i] = LoadGlobal<Source>(aligned + kSourceBytes);
      } else {
        low[i] = LoadEdge<kSourceBytes>(aligned, readable);
        high[i] = LoadEdge<kSourceBytes>(aligned + kSourceBytes, readable);
      }
    }
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t skip = LowBits(places[i].src) % kSourceBytes;
      if (skip != 0) low[i] = Source::Straddle(low[i], high[i], skip);
    }
  }

  // Finds this thread's vectors, and the index in its row of each vector's first element. The index
  // is negative if the vector starts before the row, and past the row if there is no such vector.
  static BUFSRV_INLINE void Find(const Params& params, const Thread& thread, const Place& origin,
                                 Place* places, int* firsts) {
    uint32_t rows[kVectors];
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t vector = IndexOf(thread, i);
      rows[i] = vector;
      const uint32_t in_row = params.vectors.Split(rows[i]);
      firsts[i] =
          static_cast<int>(vector < params.count ? in_row * kElements : params.length + kElements);
      places[i] = origin;
    }
    Locate<kVectors>(params.common.grid, rows, places);
    BUFSRV_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      firsts[i] -= static_cast<int>(LowBits(places[i].dst) / kTo % kElements);
      places[i].src += int64_t{firsts[i]} * kFrom;
      places[i].dst += int64_t{firsts[i]} * kTo;
      places[i].position += firsts[i];
    }
  }
};

template <int kFrom, int kTo, bool kBits>
using RowKernel = BasicRowKernel<kFrom, kTo, kBits, false>;

// The version for a single aligned row. It needs no code for other cases, which leaves registers
// for twice the loads.
template <int kFrom, int kTo, bool kBits>
using FlatKernel = BasicRowKernel<kFrom, kTo, kBits, true>;

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_ROW_KERNEL_H_
