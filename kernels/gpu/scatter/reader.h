// The scatter kernel's first step: from the source's lines to shared memory.
#ifndef BUFSRV_KERNELS_GPU_SCATTER_READER_H_
#define BUFSRV_KERNELS_GPU_SCATTER_READER_H_

#include "kernels/gpu/convert.h"
#include "kernels/gpu/scatter/params.h"

namespace bufsrv::kernels {

template <int kFrom, int kTo, bool kBits>
class ScatterReader {
 public:
  // Fills in the tables of lines and places. `cell` is where the tile's cell of the grid starts.
  BUFSRV_INLINE void Prepare(const ScatterParams& params, const Thread& thread,
                             const Corner& corner, const std::byte* cell,
                             const Readable& readable) {
    words_ = readable.begin + (-LowBits(readable.begin) % kLoadBytes);
    word_count_ = static_cast<uint32_t>(readable.end - words_) / kLoadBytes;
    FillLines(params, thread, corner, cell - words_);
    if (!params.is_transposition) FillPlaces(params, thread);
  }

  // Moves this thread's share of the tile to shared memory.
  BUFSRV_INLINE void Scatter(const ScatterParams& params, const Thread& thread) const {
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
      // Not unrolled, so that the code for each pair of formats is compiled once.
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
  // A line's second table entry has its offset in shared memory above these low bits, which hold
  // the line's bit offset within its first word.
  static constexpr int kShiftBits = 5;

  // The table has each line's first word, counted from `words_`, and then each one's second entry.
  static BUFSRV_INLINE void FillLines(const ScatterParams& params, const Thread& thread,
                                      const Corner& corner, uint32_t cell) {
    auto* const table = reinterpret_cast<uint32_t*>(thread.shared + params.line_table);
    BUFSRV_ROLLED
    for (uint32_t line = thread.index; line < params.lines; line += thread.count) {
      uint32_t index = line;
      uint32_t src = cell + corner.first_across * params.line_step;
      uint32_t dst = 0;
      if (!params.is_transposition) {
        const uint32_t piece =
            Min(params.pieces.Split(index) * params.piece_length, params.last_piece);
        const uint32_t other = params.others.Split(index);
        src += piece * params.line_step + params.others_src.Offset(other);
        dst = piece * params.piece_dst + params.others_dst.Offset(other);
      }
      const uint32_t along = Min(index * params.along_step, params.along.count - params.along_step);
      src += params.along_src.Offset(corner.first_along + along);
      dst += along * params.along_dst;
      table[line] = src / kLoadBytes;
      table[params.lines + line] = dst / kWidening << kShiftBits | src % 4 * 8;
    }
  }

  // How many elements a load's word is rotated by, before they are stored one by one.
  static BUFSRV_INLINE uint32_t Turn(const ScatterParams& params, uint32_t load) {
    return kPerLoad == 1 ? 0 : ScatterTurn(params.turn_mask, load) / kFrom;
  }

  // The table has an entry for each element of each rotated load. Entries past the line's end are
  // 0.
  static BUFSRV_INLINE void FillPlaces(const ScatterParams& params, const Thread& thread) {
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

  // Volatile, or the compiler saves registers by waiting for some loads before it starts the rest.
  static BUFSRV_INLINE Load Fetch(const std::byte* address) {
#if __CUDA_ARCH__ >= 800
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

  // Does one load from each of the lines from `line` on. A line's last load may run past its end.
  BUFSRV_INLINE void Read(const ScatterParams& params, const Thread& thread, uint32_t line,
                          uint32_t load, Load* loads) const {
    const std::byte* const table = thread.shared + params.line_table;
    uint32_t firsts[kLines];
    ReadTable<kLines>(table, line, firsts);
    if constexpr (kPerLoad > 1) {
      uint32_t furthest = 0;  // an index before `words_` wraps around to a huge value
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
  BUFSRV_INLINE void ReadAtEdge(const ScatterParams& params, const Thread& thread, uint32_t line,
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
    CastAlike<kFrom, kTo, !kCastsFirst, kCount>(common, in, out);
  }

  static BUFSRV_INLINE void PutElements(const ScatterParams& params, const Thread& thread,
                                        uint32_t line, uint32_t load, const Register<kHeld>* out) {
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

  static BUFSRV_INLINE void PutVectors(const ScatterParams& params, const Thread& thread,
                                       uint32_t line, uint32_t load, const Load* loads,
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

  const std::byte* words_;  // the first aligned Load that lies wholly in the source
  uint32_t word_count_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_SCATTER_READER_H_
