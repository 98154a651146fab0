// The strip kernel's ways to resample source rows across, for one column of the result.
//
// Each reader has:
//   Open(params, placed, plane, begin, end)  for a strip that needs the columns [begin, end)
//   Weigh(params, thread, x, window, begin)  keeps the column's weights, and returns their sum
//   Read(params, thread, turn, sums)         gives the weighted sums of kRowsAtOnce turns' rows
#ifndef BUFSRV_KERNELS_GPU_RESIZE_READERS_H_
#define BUFSRV_KERNELS_GPU_RESIZE_READERS_H_

#include "kernels/gpu/resize/pixels.h"
#include "kernels/gpu/resize/stager.h"

namespace bufsrv::kernels {

// A thread's column weights lie a block's width apart, so that a warp meets no bank conflict.
template <typename T>
BUFSRV_INLINE T& ColumnWeight(const ResizeParams& params, const Thread& thread, int index) {
  return Table<T>(thread, params.memory.column_weights)[index * thread.count + thread.index];
}

// Keeps the weights of `count` pixels from `first` on as floats, and returns their sum.
BUFSRV_INLINE float KeepWeights(const ResizeParams& params, const Thread& thread, const Sampling& x,
                                const Window& window, int first, int count) {
  float sum = 0;
  BUFSRV_ROLLED
  for (int i = 0; i < count; ++i) {
    const int pixel = first + i;
    const float weight = pixel >= window.begin && pixel < window.end ? x.Weight(window, pixel) : 0;
    sum += ColumnWeight<float>(params, thread, i) = weight;
  }
  return sum;
}

// Pixels of kBytes bytes. Weights have 16 bits, so one instruction multiplies and adds two bytes,
// and no byte is converted.
template <int kBytes>
class ByteReader {
 public:
  static constexpr bool kIsStaged = true;
  static constexpr int kChannels = kBytes;
  static constexpr int kFewestChannels = Min(kBytes, 3);

  BUFSRV_INLINE void Open(const ResizeParams& params, const Placement& placed, int plane, int begin,
                          int end) {
    const Picture& picture = placed.picture;
    const int last_bytes = kBytes == 4 ? params.scene.channels : kBytes;
    stager.planes[0] = {picture.data + plane * picture.channel, picture.row, picture.height,
                        (picture.width - 1) * kBytes + last_bytes, begin * kBytes};
    stager.Shape(params.memory, (end - begin) * kBytes);
  }

  BUFSRV_INLINE float Weigh(const ResizeParams& params, const Thread& thread, const Sampling& x,
                            const Window& window, int begin) {
    start_ = (window.begin - begin) * kBytes;
    pairs_ = CeilDiv(x.taps(), 2);
    int sum = 0;
    BUFSRV_ROLLED
    for (int i = 0; i < pairs_; ++i) {
      uint32_t halves[2];
      BUFSRV_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int pixel = window.begin + 2 * i + half;
        const float weight = pixel < window.end ? x.Weight(window, pixel) : 0;
        const auto whole = static_cast<int>(std::rint(weight * (1 << 14)));
        sum += whole;
        halves[half] = whole;
      }
      ColumnWeight<uint32_t>(params, thread, i) = Join<2, 4>(halves);
    }
    return static_cast<float>(sum);
  }

  BUFSRV_INLINE void Read(const ResizeParams& params, const Thread& thread, int turn,
                          float (*sums)[kChannels]) const {
    const auto starts = stager.Find(params.memory, thread, turn);
    Line lines[kRowsAtOnce];
    BUFSRV_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const uint32_t at = starts.of[r] + start_;
      const uint32_t* const words = Table<uint32_t>(thread, at / 4 * 4);
      lines[r] = {words + 1, *words, at * 8, {}};
    }
    const uint32_t* weights = &ColumnWeight<uint32_t>(params, thread, 0);
    BUFSRV_ROLLED
    for (int left = pairs_; left > 1; left -= 2, weights += 2 * thread.count) {
      const uint32_t both[] = {weights[0], weights[thread.count]};
      BUFSRV_UNROLL
      for (Line& line : lines) line.template Add<2>(both);
    }
    if (pairs_ % 2 != 0) {
      BUFSRV_UNROLL
      for (Line& line : lines) line.template Add<1>(weights);
    }
    BUFSRV_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      BUFSRV_UNROLL
      for (int c = 0; c < kChannels; ++c) sums[r][c] = static_cast<float>(lines[r].sums[c]);
    }
  }

  Stager<1> stager;

 private:
  // Walks along one row's window, which may start anywhere in a word.
  struct Line {
    // Adds the next kPairs pairs of pixels. One pair must be the last.
    template <int kPairs>
    BUFSRV_INLINE void Add(const uint32_t* weights) {
      constexpr int kWords = CeilDiv(2 * kPairs * kBytes, 4);
      uint32_t words[kWords];
      BUFSRV_UNROLL
      for (uint32_t& word : words) {
        const uint32_t ahead = *next++;
        word = ShiftDown(behind, ahead, shift);
        behind = ahead;
      }
      BUFSRV_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        if constexpr (kBytes == 1) {
          sums[0] = AddProducts(weights[pair], words[0], pair, sums[0]);
        } else {
          const int first = 2 * pair * kBytes;
          BUFSRV_UNROLL
          for (int c = 0; c < kBytes; ++c) {
            // Two channels of both pixels, each channel's bytes side by side.
            const uint32_t places = (first % 4 + c / 2 * 2) * 0x1111 + 0x1100 + kBytes * 0x1010;
            const uint32_t bytes =
                PickBytes(words[first / 4], words[first / 4 + 1], places & 0x7777);
            sums[c] = AddProducts(weights[pair], bytes, c % 2, sums[c]);
          }
        }
      }
    }

    const uint32_t* next;
    uint32_t behind;
    uint32_t shift;
    int sums[kChannels];
  };

  // The 32 bits that start `bits` % 32 into `low`, and go on in `high`.
  static BUFSRV_INLINE uint32_t ShiftDown(uint32_t low, uint32_t high, uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __funnelshift_r(low, high, bits);
#else
    return static_cast<uint32_t>((low | uint64_t{high} << 32) >> bits % 32);
#endif
  }

  // Each hexadecimal digit of `places` picks one of the eight bytes.
  static BUFSRV_INLINE uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t places) {
#ifdef __CUDA_ARCH__
    return __byte_perm(low, high, places);
#else
    uint32_t picked = 0;
    for (int i = 0; i < 4; ++i) {
      picked |= ((low | uint64_t{high} << 32) >> (places >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
    }
    return picked;
#endif
  }

  // Adds two signed 16-bit weights times the two bytes in that half of `bytes`.
  static BUFSRV_INLINE int AddProducts(uint32_t weights, uint32_t bytes, int half, int sum) {
#ifdef __CUDA_ARCH__
    if (half == 0) asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(bytes));
    if (half == 1) asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(bytes));
    return sum;
#else
    bytes >>= 16 * half;
    return sum + static_cast<int16_t>(weights) * static_cast<uint8_t>(bytes) +
           static_cast<int16_t>(weights >> 16) * static_cast<uint8_t>(bytes >> 8);
#endif
  }

  uint32_t start_;  // of the window, in a line
  int pairs_;
};

// Takes the two pixels that share a chroma sample together.
class Nv12Reader {
 public:
  static constexpr bool kIsStaged = true;
  static constexpr int kChannels = 3;
  static constexpr int kFewestChannels = 3;

  BUFSRV_INLINE void Open(const ResizeParams& params, const Placement& placed, int /*plane*/,
                          int begin, int end) {
    const Picture& picture = placed.picture;
    const int first = Even(begin);
    stager.planes[0] = {picture.data, picture.row, picture.height, picture.width, first};
    stager.planes[1] = {picture.chroma, picture.chroma_row, picture.height / 2, picture.width,
                        first};
    stager.Shape(params.memory, Even(end + 1) - first);
  }

  BUFSRV_INLINE float Weigh(const ResizeParams& params, const Thread& thread, const Sampling& x,
                            const Window& window, int begin) {
    start_ = Even(window.begin) - Even(begin);
    count_ = Even(window.end + 1) - Even(window.begin);
    return KeepWeights(params, thread, x, window, Even(window.begin), count_);
  }

  BUFSRV_INLINE void Read(const ResizeParams& params, const Thread& thread, int turn,
                          float (*sums)[kChannels]) const {
    const auto starts = stager.Find(params.memory, thread, turn);
    const uint8_t* luma[kRowsAtOnce];
    const uint8_t* chroma[kRowsAtOnce];
    BUFSRV_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      luma[r] = Table<uint8_t>(thread, starts.of[2 * r] + start_);
      chroma[r] = Table<uint8_t>(thread, starts.of[2 * r + 1] + start_);
    }
    const ColorConversion& color = params.scene.color;
    BUFSRV_ROLLED
    for (int i = 0; i < count_; i += 2) {
      const float weights[] = {ColumnWeight<float>(params, thread, i),
                               ColumnWeight<float>(params, thread, i + 1)};
      BUFSRV_UNROLL
      for (int r = 0; r < kRowsAtOnce; ++r) {
        float tint[3];
        color.Tint(color.Sample(chroma[r][i]), color.Sample(chroma[r][i + 1]), tint);
        BUFSRV_UNROLL
        for (int half = 0; half < 2; ++half) {
          const float y = color.Sample(luma[r][i + half]);
          BUFSRV_UNROLL
          for (int c = 0; c < 3; ++c) {
            sums[r][c] = std::fma(weights[half], color.Mix(y, tint[c]), sums[r][c]);
          }
        }
      }
    }
  }

  Stager<2> stager;

 private:
  static BUFSRV_INLINE int Even(int value) { return value & ~1; }

  uint32_t start_;  // of the window's first pair, in a line
  int count_;       // of the pixels in its pairs
};

// Any dtype and any strides. It stages nothing, and leaves it to L1 that windows overlap.
class DirectReader {
 public:
  static constexpr bool kIsStaged = false;
  static constexpr int kChannels = kMaxImageChannels;
  static constexpr int kFewestChannels = 1;

  BUFSRV_INLINE void Open(const ResizeParams& /*params*/, const Placement& placed, int /*plane*/,
                          int /*begin*/, int /*end*/) {
    picture_ = placed.picture;
  }

  BUFSRV_INLINE float Weigh(const ResizeParams& params, const Thread& thread, const Sampling& x,
                            const Window& window, int /*begin*/) {
    first_ = window.begin;
    count_ = window.end - window.begin;
    return KeepWeights(params, thread, x, window, first_, count_);
  }

  BUFSRV_INLINE void Read(const ResizeParams& params, const Thread& thread, int turn,
                          float (*sums)[kChannels]) const {
    const auto rows = *Table<Aligned<int, kRowsAtOnce>>(thread, params.memory.rows + 4 * turn);
    WithPixels(params.scene, [&](auto pixels) {
      BUFSRV_ROLLED
      for (int i = 0; i < count_; ++i) {
        const float weight = ColumnWeight<float>(params, thread, i);
        if (weight == 0) continue;
        float values[kRowsAtOnce][kChannels] = {};
        BUFSRV_UNROLL
        for (int r = 0; r < kRowsAtOnce; ++r) {
          pixels.Load(params.scene, picture_, rows.of[r], first_ + i, values[r]);
        }
        BUFSRV_UNROLL
        for (int r = 0; r < kRowsAtOnce; ++r) {
          BUFSRV_UNROLL
          for (int c = 0; c < kChannels; ++c)
            sums[r][c] = std::fma(weight, values[r][c], sums[r][c]);
        }
      }
    });
  }

 private:
  Picture picture_;
  int first_;
  int count_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_READERS_H_
