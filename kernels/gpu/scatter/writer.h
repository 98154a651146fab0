// The scatter kernel's second step: from shared memory to the destination's runs.
#ifndef BUFSRV_KERNELS_GPU_SCATTER_WRITER_H_
#define BUFSRV_KERNELS_GPU_SCATTER_WRITER_H_

#include "kernels/gpu/convert.h"
#include "kernels/gpu/scatter/params.h"

namespace bufsrv::kernels {

template <int kFrom, int kTo, bool kBits>
class ScatterWriter {
 public:
  // Fills in the table of runs. `cell` is where the tile's cell of the grid starts.
  BUFSRV_INLINE void Prepare(const ScatterParams& params, const Thread& thread,
                             const Corner& corner, std::byte* cell) {
    dst_ = cell;
    runs_ =
        Min(params.across.count, params.across.size - corner.own_across) * params.runs_per_across;
    has_ends_ = !params.is_aligned && (params.along.margin() == 0 || corner.own_along == 0 ||
                                       IsLastAlong(params, corner));
    FillRuns(params, thread, corner);
  }

  // Writes this thread's share of the tile.
  BUFSRV_INLINE void Store(const ScatterParams& params, const Thread& thread) const {
    StoreSectors(params, thread);
    if (has_ends_) StoreEnds(params, thread);
  }

 private:
  static constexpr ScatterSizes kSizes = {kFrom, kTo, kBits};
  static constexpr int kHeld = kSizes.held;
  static constexpr int kWidening = kSizes.widening;
  static constexpr int kPerLoad = kSizes.per_load;

  // What the tile writes of a run. The table holds it as one word.
  struct Stretch {
    int32_t dst;
    uint16_t shared;
    uint16_t length;  // in elements

    BUFSRV_INLINE uint32_t bytes() const { return length * kTo; }
  };

  static BUFSRV_INLINE bool IsLastAlong(const ScatterParams& params, const Corner& corner) {
    return corner.own_along + params.along.count >= params.along.size;
  }

  // With a margin, the cuts between tiles move back to the start of a sector.
  BUFSRV_INLINE void FillRuns(const ScatterParams& params, const Thread& thread,
                              const Corner& corner) const {
    const uint32_t margin = params.along.margin();
    const uint32_t mask = margin == 0 ? 0 : kSector - 1;
    // Start at the last thread, since the first threads are filling the table of lines.
    BUFSRV_ROLLED
    for (uint32_t i = thread.count - 1 - thread.index; i < runs_; i += thread.count) {
      const uint32_t run = i + (corner.own_across - corner.first_across) * params.runs_per_across;
      const int32_t dst = params.run_dst.Offset(corner.own_across * params.runs_per_across + i);
      const auto cut = [&](uint32_t along) {
        const uint32_t bytes = (along + margin) * params.along_dst;
        return bytes - ((LowBits(dst_) + dst + bytes) & mask);
      };
      const uint32_t begin = corner.own_along == 0 ? 0 : cut(corner.own_along);
      const uint32_t end = IsLastAlong(params, corner) ? params.along.size * params.along_dst
                                                       : cut(corner.own_along + params.along.step);
      const uint32_t slot = params.is_transposition
                                ? run % kPerLoad * params.line_loads.divisor() + run / kPerLoad
                                : run;
      const Stretch stretch = {
          dst + static_cast<int32_t>(begin),
          static_cast<uint16_t>(params.tile + slot * params.run_pitch +
                                (begin - corner.first_along * params.along_dst) / kWidening),
          static_cast<uint16_t>((end - begin) / kTo)};
      reinterpret_cast<uint64_t*>(thread.shared + params.run_table)[i] = BitCast<uint64_t>(stretch);
    }
  }

  static BUFSRV_INLINE Stretch StretchOf(const ScatterParams& params, const Thread& thread,
                                         uint32_t run) {
    return BitCast<Stretch>(
        reinterpret_cast<const uint64_t*>(thread.shared + params.run_table)[run]);
  }

  // The bytes of a stretch before its first whole sector, if it is long enough to have one.
  BUFSRV_INLINE uint32_t Head(const Stretch& stretch) const {
    return -(LowBits(dst_) + stretch.dst) % kSector;
  }

  BUFSRV_INLINE void StoreSectors(const ScatterParams& params, const Thread& thread) const {
    constexpr int kCount = kVectorBytes / kTo;
    using Held = Vector<kCount * kHeld>;
    const uint32_t count = runs_ * params.run_vectors.divisor();
    BUFSRV_ROLLED
    for (uint32_t item = thread.index; item < count; item += thread.count) {
      uint32_t run = item;
      const uint32_t within = params.run_vectors.Split(run) * kVectorBytes;
      const Stretch stretch = StretchOf(params, thread, run);
      if (Head(stretch) + (within | (kSector - 1)) >= stretch.bytes()) continue;
      const uint32_t at = Head(stretch) + within;
      const uint32_t offset = stretch.shared + at / kWidening;
      const uint32_t skip = offset / kHeld % kCount * kHeld;
      const auto* const shared =
          reinterpret_cast<const Held*>(thread.shared) + offset / kHeld / kCount;
      const Held low = shared[0];
      const Held high = shared[1];
      const Held held = Held::Straddle(low, high, skip);
      std::byte* const dst = Advance(dst_, stretch.dst + static_cast<int32_t>(at), 1);
      if constexpr (kWidening == 1) {
        StoreGlobal(dst, held);
      } else {
        Register<kFrom> in[kCount];
        held.template Unpack<kFrom>(in);
        Register<kTo> out[kCount];
        CastAlike<kFrom, kTo, false, kCount>(params.common, in, out);
        StoreGlobal(dst, Vector<kVectorBytes>::Pack<kTo>(out));
      }
    }
  }

  // Writes the partial sectors at the ends of each Stretch. Adjacent threads take adjacent
  // elements, so that each partial sector is one request.
  BUFSRV_INLINE void StoreEnds(const ScatterParams& params, const Thread& thread) const {
    constexpr uint32_t kLanes = kSector / kTo;
    const uint32_t lane = thread.index % kLanes * kTo;
    BUFSRV_ROLLED
    for (uint32_t run = thread.index / kLanes; run < runs_; run += thread.count / kLanes) {
      const Stretch stretch = StretchOf(params, thread, run);
      const uint32_t head = Min(Head(stretch), stretch.bytes());
      const uint32_t tail = stretch.bytes() - (stretch.bytes() - head) % kSector;
      const uint32_t ats[2] = {lane, tail + lane};
      const bool is_due[2] = {lane < head, tail + lane < stretch.bytes()};
      const std::byte* const shared = thread.shared + stretch.shared;
      Register<kHeld> in[2] = {};
      BUFSRV_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (is_due[i]) in[i] = *reinterpret_cast<const Word<kHeld>*>(shared + ats[i] / kWidening);
      }
      Register<kTo> out[2];
      CastAlike<kFrom, kTo, kWidening == 1, 2>(params.common, in, out);
      BUFSRV_UNROLL
      for (int i = 0; i < 2; ++i) {
        std::byte* const dst = Advance(dst_, stretch.dst + static_cast<int32_t>(ats[i]), 1);
        if (is_due[i]) StoreGlobal(dst, static_cast<Word<kTo>>(out[i]));
      }
    }
  }

  std::byte* dst_;  // of this cell of the grid
  uint32_t runs_;   // that the tile writes
  bool has_ends_;   // some of its stretches may start or end within a sector
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_SCATTER_WRITER_H_
