// Permutes large dense arrays whose sizes suit the tile kernel badly: odd, short or many axes.
//
// Threads read along the source's lines, and put each element where it belongs in shared memory,
// which is laid out like the destination. Then they copy the runs out in whole sectors. Shared
// memory holds the narrower of the two types, so a cast that widens comes last, and others first.
// Tables of the tile's lines and runs hide how many axes those have.
#ifndef BUFSRV_KERNELS_GPU_SCATTER_KERNEL_H_
#define BUFSRV_KERNELS_GPU_SCATTER_KERNEL_H_

#include "kernels/gpu/parts.h"
#include "kernels/gpu/scatter/params.h"

namespace bufsrv::kernels {

template <int kFrom, int kTo, bool kBits>
class ScatterKernel {
 public:
  using Params = ScatterParams;

  // Fills in the tables. Returns how many steps follow, each after a barrier.
  BUFSRV_INLINE int Prepare(const Params& params, const Thread& thread) {
    const Place origin = Origin(params.common, thread);
    uint32_t index = thread.block;
    const uint32_t member = params.group_tiles.Split(index);
    const uint32_t along = params.tiles_along.Split(index) * params.along.step;
    const uint32_t across =
        (params.groups.Split(index) * params.group_tiles.divisor() + member) * params.across.step;
    if (across >= params.across.size) return 0;
    Place place = origin;
    Locate<1>(params.common.grid, &index, &place);
    const Tile tile = {.own_along = along,
                       .own_across = across,
                       .first_along = Min(along, params.along.size - params.along.count),
                       .first_across = Min(across, params.across.size - params.across.count)};

    const std::byte* const begin = origin.src + params.common.src_begin;
    words_ = begin + (-LowBits(begin) % kLoadBytes);
    word_count_ = static_cast<uint32_t>(origin.src + params.common.src_end - words_) / kLoadBytes;
    dst_ = place.dst;
    runs_ = Min(params.across.count, params.across.size - across) * params.runs_per_across;
    has_ends_ = !params.is_aligned &&
                (params.along.margin() == 0 || along == 0 || IsLastAlong(params, tile));
    FillLines(params, thread, tile, place.src - words_);
    FillRuns(params, thread, tile);
    if (!params.is_transposition) FillPlaces(params, thread);
    return 2;
  }

  BUFSRV_INLINE void Step(const Params& params, const Thread& thread, int step) const {
    if (step == 0) return Scatter(params, thread);
    StoreSectors(params, thread);
    if (has_ends_) StoreEnds(params, thread);
  }

 private:
  static constexpr ScatterSizes kSizes = {kFrom, kTo, kBits};
  static constexpr int kHeld = kSizes.held;
  static constexpr int kWidening = kSizes.widening;
  static constexpr int kPerLoad = kSizes.per_load;
  static constexpr int kLines = kSizes.lines;
  static constexpr int kBatch = kSizes.batch;
  static constexpr bool kCastsFirst = !kBits && kWidening == 1;
  using Load = Register<kFrom>;
  static constexpr int kLoadBytes = sizeof(Load);
  // A line's second entry has its bytes of shared memory above this many bits. Those say how many
  // bits into its first word the line starts.
  static constexpr int kShiftBits = 5;

  // Where a tile starts in each chain: where it would, and where it reads from if it moved back.
  struct Tile {
    uint32_t own_along;
    uint32_t own_across;
    uint32_t first_along;
    uint32_t first_across;
  };

  // What the tile writes of a run.
  struct alignas(8) Stretch {
    int32_t dst;
    uint16_t shared;
    uint16_t length;  // in elements

    BUFSRV_INLINE uint32_t bytes() const { return length * kTo; }
  };

  static BUFSRV_INLINE bool IsLastAlong(const Params& params, const Tile& tile) {
    return tile.own_along + params.along.count >= params.along.size;
  }

  // The table has each line's first word, counted from `words_`, and then each one's second entry.
  static BUFSRV_INLINE void FillLines(const Params& params, const Thread& thread, const Tile& tile,
                                      uint32_t cell) {
    auto* const table = reinterpret_cast<uint32_t*>(thread.shared + params.line_table);
    BUFSRV_ROLLED
    for (uint32_t line = thread.index; line < params.lines; line += thread.count) {
      uint32_t index = line;
      uint32_t src = cell + tile.first_across * params.line_step;
      uint32_t dst = 0;
      if (!params.is_transposition) {
        const uint32_t piece =
            Min(params.pieces.Split(index) * params.piece_length, params.last_piece);
        const uint32_t other = params.others.Split(index);
        src += piece * params.line_step + params.others_src.Offset(other);
        dst = piece * params.piece_dst + params.others_dst.Offset(other);
      }
      const uint32_t along = Min(index * params.along_step, params.along.count - params.along_step);
      src += params.along_src.Offset(tile.first_along + along);
      dst += along * params.along_dst;
      table[line] = src / kLoadBytes;
      table[params.lines + line] = dst / kWidening << kShiftBits | src % 4 * 8;
    }
  }

  // With a margin, the cuts between tiles move back to the start of a sector.
  BUFSRV_INLINE void FillRuns(const Params& params, const Thread& thread, const Tile& tile) const {
    const uint32_t margin = params.along.margin();
    const uint32_t mask = margin == 0 ? 0 : kSector - 1;
    // From the last thread down, since the first ones have lines to do.
    BUFSRV_ROLLED
    for (uint32_t i = thread.count - 1 - thread.index; i < runs_; i += thread.count) {
      const uint32_t run = i + (tile.own_across - tile.first_across) * params.runs_per_across;
      const int32_t dst = params.run_dst.Offset(tile.own_across * params.runs_per_across + i);
      const auto cut = [&](uint32_t along) {
        const uint32_t bytes = (along + margin) * params.along_dst;
        return bytes - ((LowBits(dst_) + dst + bytes) & mask);
      };
      const uint32_t begin = tile.own_along == 0 ? 0 : cut(tile.own_along);
      const uint32_t end = IsLastAlong(params, tile) ? params.along.size * params.along_dst
                                                     : cut(tile.own_along + params.along.step);
      const uint32_t slot = params.is_transposition
                                ? run % kPerLoad * params.line_loads.divisor() + run / kPerLoad
                                : run;
      reinterpret_cast<Stretch*>(thread.shared + params.run_table)[i] = {
          dst + static_cast<int32_t>(begin),
          static_cast<uint16_t>(params.tile + slot * params.run_pitch +
                                (begin - tile.first_along * params.along_dst) / kWidening),
          static_cast<uint16_t>((end - begin) / kTo)};
    }
  }

  // How many elements a load's word is turned by, before they are stored one by one.
  static BUFSRV_INLINE uint32_t Turn(const Params& params, uint32_t load) {
    return kPerLoad == 1 ? 0 : ScatterTurn(params.turn_mask, load) / kFrom;
  }

  // The table has an entry for each element of each load, once that is turned. Past the line's
  // end, that is 0.
  static BUFSRV_INLINE void FillPlaces(const Params& params, const Thread& thread) {
    BUFSRV_ROLLED
    for (uint32_t i = thread.count - 1 - thread.index; i < params.line_loads.divisor() * kPerLoad;
         i += thread.count) {
      const uint32_t load = i / kPerLoad;
      const uint32_t element = load * kPerLoad + (i + Turn(params, load)) % kPerLoad;
      reinterpret_cast<uint32_t*>(thread.shared)[i] =
          element < params.line_length ? params.tile + params.line_shared.Offset(element) : 0;
    }
  }

  template <int kCount>
  static BUFSRV_INLINE void ReadTable(const std::byte* table, uint32_t first, uint32_t* entries) {
    constexpr int kEach = Min(kCount, 4);
    BUFSRV_UNROLL
    for (int i = 0; i < kCount; i += kEach) {
      const auto vector = *reinterpret_cast<const Vector<4 * kEach>*>(table + 4 * first + 4 * i);
      vector.template Unpack<4>(entries + i);
    }
  }

  BUFSRV_INLINE void Scatter(const Params& params, const Thread& thread) const {
    BUFSRV_ROLLED
    for (uint32_t item = thread.index;; item += thread.count) {
      uint32_t line = item;
      const uint32_t load = params.line_loads.Split(line);
      line *= kLines;
      if (line >= params.lines) return;
      Load loads[kLines];
      Read(params, thread, line, load, loads);
      if constexpr (kPerLoad > 1) {
        if (params.turn_mask != 0) {
          BUFSRV_UNROLL
          for (Load& word : loads) word = ShiftDown(word, word, Turn(params, load) * kFrom * 8);
        }
      }
      // Rolled, so that the code for every pair of formats is there once.
      BUFSRV_ROLLED
      for (int done = 0; done < kLines; done += kBatch) {
        Register<kHeld> out[kPerLoad * kBatch];
        TakeApart(params.common, loads, out);
        if (params.is_transposition) {
          PutVectors(params, thread, line + done, load, loads, out);
        } else {
          PutElements(params, thread, line + done, load, out);
        }
        BUFSRV_UNROLL
        for (int i = kBatch; i < kLines; ++i) loads[i - kBatch] = loads[i];
      }
    }
  }

  // Volatile, or the compiler saves registers by waiting for some loads before it starts the rest.
  static BUFSRV_INLINE Load Fetch(const std::byte* address) {
#if __CUDA_ARCH__ >= 750
    Load value;
    if constexpr (kLoadBytes == 4) {
      asm volatile("ld.global.L2::256B.b32 %0, [%1];" : "=r"(value) : "l"(address));
    } else {
      asm volatile("ld.global.L2::256B.b64 %0, [%1];" : "=l"(value) : "l"(address));
    }
    return value;
#else
    return LoadGlobal<Load>(address);
#endif
  }

  // Does that load of each of the lines from `line` on. A line's last may have other elements too.
  BUFSRV_INLINE void Read(const Params& params, const Thread& thread, uint32_t line, uint32_t load,
                          Load* loads) const {
    const std::byte* const table = thread.shared + params.line_table;
    uint32_t firsts[kLines];
    ReadTable<kLines>(table, line, firsts);
    if constexpr (kPerLoad > 1) {
      uint32_t furthest = 0;  // a word before `words_` has wrapped around, and is far too
      BUFSRV_UNROLL
      for (const uint32_t first : firsts) furthest = Max(furthest, first);
      if (furthest + load + 1 >= word_count_) return ReadAtEdge(params, thread, line, load, loads);
    }
    const std::byte* const base = words_ + load * kLoadBytes;
    const auto address = [&](int i) {
      return Advance(base, static_cast<int32_t>(firsts[i]), kLoadBytes);
    };
    if constexpr (kPerLoad > 1) {
      if (params.lines_straddle) {
        uint32_t next[kLines];
        BUFSRV_UNROLL
        for (int i = 0; i < kLines; ++i) {
          loads[i] = Fetch(address(i));
          next[i] = Fetch(address(i) + kLoadBytes);
        }
        uint32_t shifts[kLines];
        ReadTable<kLines>(table, params.lines + line, shifts);
        BUFSRV_UNROLL
        for (int i = 0; i < kLines; ++i) loads[i] = ShiftDown(loads[i], next[i], shifts[i]);
        return;
      }
    }
    BUFSRV_UNROLL
    for (int i = 0; i < kLines; ++i) loads[i] = Fetch(address(i));
  }

  // Reads only the lines' own bytes, since words may reach out of the array. Written to be small.
  BUFSRV_INLINE void ReadAtEdge(const Params& params, const Thread& thread, uint32_t line,
                                uint32_t load, Load* loads) const {
    const auto* const table = reinterpret_cast<const uint32_t*>(thread.shared + params.line_table);
    BUFSRV_UNROLL
    for (int i = 0; i < kLines; ++i) loads[i] = 0;
    BUFSRV_ROLLED
    for (uint32_t at = line; at < line + kLines; ++at) {
      const std::byte* const start =
          words_ + static_cast<int32_t>(4 * table[at] + table[params.lines + at] / 8 % 4);
      BUFSRV_UNROLL
      for (int i = 1; i < kLines; ++i) loads[i - 1] = loads[i];
      loads[kLines - 1] =
          LoadEdge<4>(start + 4 * load, {start, start + params.line_length * kFrom}).units[0];
    }
  }

  // Converts if `kCasts`, and otherwise copies.
  template <bool kCasts, int kCount, typename In, typename Out>
  static BUFSRV_INLINE void Convert(const Common& common, const In* in, Out* out) {
    if constexpr (kCasts) {
      CastBatch<kFrom, kTo, kCount>(common.cast, in, out, kCount, [&]<typename Real>(Real* values) {
        const auto affine = *reinterpret_cast<const Affine<Real>*>(common.scaling.words);
        BUFSRV_UNROLL
        for (int i = 0; i < kCount; ++i) values[i] = affine(values[i]);
      });
    } else {
      BUFSRV_UNROLL
      for (int i = 0; i < kCount; ++i) out[i] = in[i];
    }
  }

  // Gives a batch's elements as shared memory holds them, by their place in a load and then by
  // line.
  static BUFSRV_INLINE void TakeApart(const Common& common, const Load* loads,
                                      Register<kHeld>* out) {
    constexpr int kCount = kPerLoad * kBatch;
    Register<kFrom> in[kCount];
    BUFSRV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      in[i] = static_cast<Word<kFrom>>(loads[i % kBatch] >> (i / kBatch * kFrom * 8));
    }
    Convert<kCastsFirst, kCount>(common, in, out);
  }

  static BUFSRV_INLINE void PutElements(const Params& params, const Thread& thread, uint32_t line,
                                        uint32_t load, const Register<kHeld>* out) {
    uint32_t places[kPerLoad];
    ReadTable<kPerLoad>(thread.shared, load * kPerLoad, places);
    uint32_t lines[kBatch];
    ReadTable<kBatch>(thread.shared + params.line_table, params.lines + line, lines);
    BUFSRV_UNROLL
    for (int j = 0; j < kPerLoad; ++j) {
      if (kPerLoad > 1 && places[j] == 0) continue;
      BUFSRV_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        *reinterpret_cast<Word<kHeld>*>(thread.shared + places[j] + (lines[i] >> kShiftBits)) =
            static_cast<Word<kHeld>>(out[j * kBatch + i]);
      }
    }
  }

  // Element j of each of the words from `loads` on, side by side.
  static BUFSRV_INLINE uint32_t Column(const Load* loads, int j) {
    if constexpr (kFrom == 2) return PickBytes(loads[0], loads[1], j == 0 ? 0x5410 : 0x7632);
    const uint32_t pairs = j < 2 ? 0x5140 : 0x7362;
    return PickBytes(PickBytes(loads[0], loads[1], pairs), PickBytes(loads[2], loads[3], pairs),
                     j % 2 == 0 ? 0x5410 : 0x7632);
  }

  static BUFSRV_INLINE void PutVectors(const Params& params, const Thread& thread, uint32_t line,
                                       uint32_t load, const Load* loads,
                                       const Register<kHeld>* out) {
    constexpr int kElements = Min(kBatch, kVectorBytes / kHeld);
    using Piece = Vector<kElements * kHeld>;
    BUFSRV_UNROLL
    for (int j = 0; j < kPerLoad; ++j) {
      const uint32_t slot = j * params.line_loads.divisor() + load;
      auto* const pieces = reinterpret_cast<Piece*>(thread.shared + params.tile +
                                                    slot * params.run_pitch + line * kHeld);
      BUFSRV_UNROLL
      for (int i = 0; i < kBatch; i += kElements) {
        Piece piece = Piece::template Pack<kHeld>(out + j * kBatch + i);
        if constexpr (!kCastsFirst && kPerLoad > 1) {
          // The same, with fewer instructions.
          BUFSRV_UNROLL
          for (int k = 0; k < Piece::kUnits; ++k) {
            piece.units[k] = Column(loads + i + k * kPerLoad, j);
          }
        }
        pieces[i / kElements] = piece;
      }
    }
  }

  static BUFSRV_INLINE Stretch StretchOf(const Params& params, const Thread& thread, uint32_t run) {
    return BitCast<Stretch>(
        reinterpret_cast<const uint64_t*>(thread.shared + params.run_table)[run]);
  }

  // The bytes of a stretch before its first whole sector, if it is long enough to have one.
  BUFSRV_INLINE uint32_t Head(const Stretch& stretch) const {
    return -(LowBits(dst_) + stretch.dst) % kSector;
  }

  BUFSRV_INLINE void StoreSectors(const Params& params, const Thread& thread) const {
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
      const uint32_t skip = offset % sizeof(Held) / kHeld * kHeld;
      const auto* const shared =
          reinterpret_cast<const Held*>(thread.shared) + offset / sizeof(Held);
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
        Convert<true, kCount>(params.common, in, out);
        StoreGlobal(dst, Vector<kVectorBytes>::Pack<kTo>(out));
      }
    }
  }

  // Writes the parts of sectors at the stretches' ends. Neighbouring threads take their elements,
  // so that each is one request.
  BUFSRV_INLINE void StoreEnds(const Params& params, const Thread& thread) const {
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
      Convert<(kWidening > 1), 2>(params.common, in, out);
      BUFSRV_UNROLL
      for (int i = 0; i < 2; ++i) {
        std::byte* const dst = Advance(dst_, stretch.dst + static_cast<int32_t>(ats[i]), 1);
        if (is_due[i]) StoreGlobal(dst, static_cast<Word<kTo>>(out[i]));
      }
    }
  }

  const std::byte* words_;  // the first aligned Load that lies wholly in the source
  uint32_t word_count_;
  std::byte* dst_;  // of this cell of the grid
  uint32_t runs_;   // that the tile writes
  bool has_ends_;   // some of its stretches may start or end within a sector
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_SCATTER_KERNEL_H_
