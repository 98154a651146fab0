// The strip kernel's ways to resample source rows across, for one column of the result.
//
// Each reader has:
//   Open()   for a block that needs some of the source
//   Weigh()  keeps the column's weights, and returns their sum
//   Read()   gives the weighted sums of the rows of kRowsAtOnce turns
#ifndef BUFSRV_KERNELS_GPU_RESIZE_READERS_H_
#define BUFSRV_KERNELS_GPU_RESIZE_READERS_H_

#include "kernels/gpu/resize/pixels.h"
#include "kernels/gpu/resize/stager.h"

namespace bufsrv::kernels {

// The source pixels that a block reads, up to but not including `right` and `bottom`.
struct Needed {
  int left;
  int right;
  int top;
  int bottom;
};

// A thread's column weights go in pairs of words, which lie a block's width apart so that a warp
// meets no bank conflict.
template <typename T>
class ColumnWeights {
 public:
  using Pair = Aligned<T, 2>;

  ColumnWeights() = default;
  // Keeps word(0) to word(count - 1), and one more if that is odd.
  template <typename Word>
  BUFSRV_INLINE ColumnWeights(const ResizeParams& params, const Thread& thread, int count,
                              Word word)
      : address_(Kept(
            SharedAddress(thread, params.memory.column_weights + thread.index * sizeof(Pair)))) {
    BUFSRV_ROLLED
    for (int i = 0; i < count; i += 2) {
      Table<Pair>(thread, params.memory.column_weights)[i / 2 * thread.count + thread.index] = {
          {word(i), word(i + 1)}};
    }
  }

  // The pair that starts with the word `even`.
  BUFSRV_INLINE Pair At(const Thread& thread, int even) const {
    return LoadShared<Pair>(thread, address_ + even * (thread.count * 4));
  }

  BUFSRV_INLINE T One(const Thread& thread, int index) const {
    return LoadShared<T>(thread, address_ + (index & ~1) * (thread.count * 4) + (index & 1) * 4);
  }

 private:
  uint32_t address_;
};

// 0 outside the window.
template <int kTaps>
BUFSRV_INLINE float WeightWithin(const Sampling& x, const Window& window, int pixel) {
  const float weight = x.Weight<kTaps>(window, pixel);
  return pixel >= window.begin && pixel < window.end ? weight : 0;
}

// Keeps the weights of the pixels from `first` to the window's end, and returns their sum.
template <int kTaps>
BUFSRV_INLINE float WeighAsFloats(const ResizeParams& params, const Thread& thread,
                                  const Sampling& x, const Window& window, int first,
                                  ColumnWeights<float>& weights) {
  float sum = 0;
  weights = {params, thread, window.end - first, [&](int i) {
               const float weight = WeightWithin<kTaps>(x, window, first + i);
               sum += weight;
               return weight;
             }};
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

  BUFSRV_INLINE void Open(const ResizeParams& params, const Thread& thread, const Placement& placed,
                          int plane, const Needed& needed) {
    const Picture& picture = placed.picture;
    const int last_bytes = kBytes == 4 ? params.scene.channels : kBytes;
    stager.planes[0] = {picture.data + plane * picture.channel, picture.row, picture.height,
                        (picture.width - 1) * kBytes + last_bytes, needed.left * kBytes};
    stager.Shape(params.memory, thread, (needed.right - needed.left) * kBytes, needed.top,
                 needed.bottom);
  }

  template <int kTaps>
  BUFSRV_INLINE float Weigh(const ResizeParams& params, const Thread& thread, const Sampling& x,
                            const Window& window, int left) {
    start_ = Kept((window.begin - left) * kBytes);
    pairs_ = CeilDiv(x.taps(), 2);
    int sum = 0;
    weights_ = {params, thread, pairs_, [&](int pair) {
                  uint32_t halves[2];
                  BUFSRV_UNROLL
                  for (int half = 0; half < 2; ++half) {
                    // The addition leaves the nearest whole number in the lowest bits.
                    const float weight =
                        WeightWithin<kTaps>(x, window, window.begin + 2 * pair + half);
                    halves[half] = BitCast<uint32_t>(std::fma(weight, 0x1p14F, 0x1.8p23F));
                  }
                  const uint32_t word = Join<2, 4>(halves);
                  sum = AddProducts(word, 0x0101, 0, sum);
                  return word;
                }};
    return static_cast<float>(sum);
  }

  BUFSRV_INLINE void Read(const ResizeParams& /*params*/, const Thread& thread, int turn,
                          float (*sums)[kChannels]) const {
    const auto starts = stager.Find(thread, turn);
    Line lines[kRowsAtOnce];
    BUFSRV_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const uint32_t at = starts.of[r] + start_;
      lines[r] = {at / 4 * 4, LoadShared<uint32_t>(thread, at / 4 * 4), at * 8, {}};
    }
    const auto add = [&](int first, auto count) {
      const auto weights = weights_.At(thread, first);
      BUFSRV_UNROLL
      for (Line& line : lines) line.template Add<decltype(count)::value>(thread, weights.of);
    };
    // The first iteration is peeled off, since it has no sums to add to.
    if (pairs_ == 1) {
      add(0, std::integral_constant<int, 1>());
    } else {
      add(0, std::integral_constant<int, 2>());
      int done = 2;
      BUFSRV_ROLLED
      for (; done + 1 < pairs_; done += 2) add(done, std::integral_constant<int, 2>());
      if (done < pairs_) add(done, std::integral_constant<int, 1>());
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
    BUFSRV_INLINE void Add(const Thread& thread, const uint32_t* weights) {
      constexpr int kWords = CeilDiv(2 * kPairs * kBytes, 4);
      uint32_t words[kWords];
      BUFSRV_UNROLL
      for (uint32_t& word : words) {
        address += sizeof behind;
        const uint32_t ahead = LoadShared<uint32_t>(thread, address);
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

    uint32_t address;  // of `behind`
    uint32_t behind;
    uint32_t shift;
    int sums[kChannels];
  };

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
  ColumnWeights<uint32_t> weights_;  // each word has a pair
};

// With a wide filter, this reads the two pixels that share a chroma sample together. With a narrow
// filter, that would read too many pixels outside the window.
class Nv12Reader {
 public:
  static constexpr bool kIsStaged = true;
  static constexpr int kChannels = 3;
  static constexpr int kFewestChannels = 3;

  BUFSRV_INLINE void Open(const ResizeParams& params, const Thread& thread, const Placement& placed,
                          int /*plane*/, const Needed& needed) {
    const Picture& picture = placed.picture;
    const int first = Even(needed.left);
    stager.planes[0] = {picture.data, picture.row, picture.height, picture.width, first};
    stager.planes[1] = {picture.chroma, picture.chroma_row, picture.height / 2, picture.width,
                        first};
    stager.Shape(params.memory, thread, Even(needed.right + 1) - first, needed.top, needed.bottom);
  }

  template <int kTaps>
  BUFSRV_INLINE float Weigh(const ResizeParams& params, const Thread& thread, const Sampling& x,
                            const Window& window, int left) {
    takes_pairs_ = x.taps() > 4;
    const int first = takes_pairs_ ? Even(window.begin) : window.begin;
    start_ = first - Even(left);
    end_ = window.end - Even(left);
    return WeighAsFloats<kTaps>(params, thread, x, window, first, weights_);
  }

  BUFSRV_INLINE void Read(const ResizeParams& params, const Thread& thread, int turn,
                          float (*sums)[kChannels]) const {
    const auto starts = stager.Find(thread, turn);
    const ColorConversion& color = params.scene.color;
    const auto sample = [&](uint32_t address) {
      return ColorConversion::Sample(LoadShared<uint8_t>(thread, address));
    };
    // Adds two pixels. `chromas` says where each one's U is in a line.
    const auto add = [&](int x, const Aligned<int, 2>& chromas) {
      const auto weights = weights_.At(thread, x - start_);
      BUFSRV_UNROLL
      for (int r = 0; r < kRowsAtOnce; ++r) {
        BUFSRV_UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint32_t chroma = starts.of[2 * r + 1] + chromas.of[half];
          float tint[3];
          color.Tint(sample(chroma), sample(chroma + 1), tint);
          const float y = sample(starts.of[2 * r] + x + half);
          BUFSRV_UNROLL
          for (int c = 0; c < 3; ++c) {
            sums[r][c] = std::fma(weights.of[half], color.Mix(y, tint[c]), sums[r][c]);
          }
        }
      }
    };
    if (takes_pairs_) {
      BUFSRV_ROLLED
      for (int x = start_; x < end_; x += 2) add(x, {{x, x}});
    } else {
      add(start_, {{Even(start_), Even(start_ + 1)}});
      if (start_ + 2 < end_) add(start_ + 2, {{Even(start_ + 2), Even(start_ + 3)}});
    }
  }

  Stager<2> stager;

 private:
  static BUFSRV_INLINE int Even(int value) { return value & ~1; }

  bool takes_pairs_;
  int start_;  // of the window, in a line
  int end_;
  ColumnWeights<float> weights_;
};

// Reads any dtype and any strides without staging, and relies on L1 where windows overlap.
class DirectReader {
 public:
  static constexpr bool kIsStaged = false;
  static constexpr int kChannels = kMaxImageChannels;
  static constexpr int kFewestChannels = 1;

  BUFSRV_INLINE void Open(const ResizeParams& /*params*/, const Thread& /*thread*/,
                          const Placement& placed, int /*plane*/, const Needed& /*needed*/) {
    picture_ = placed.picture;
  }

  template <int kTaps>
  BUFSRV_INLINE float Weigh(const ResizeParams& params, const Thread& thread, const Sampling& x,
                            const Window& window, int /*left*/) {
    first_ = window.begin;
    count_ = window.end - window.begin;
    return WeighAsFloats<kTaps>(params, thread, x, window, first_, weights_);
  }

  BUFSRV_INLINE void Read(const ResizeParams& params, const Thread& thread, int turn,
                          float (*sums)[kChannels]) const {
    const auto rows = *Table<Aligned<int, kRowsAtOnce>>(thread, params.memory.rows + 4 * turn);
    WithPixels(params.scene, [&](auto pixels) {
      BUFSRV_ROLLED
      for (int i = 0; i < count_; ++i) {
        const float weight = weights_.One(thread, i);
        if (weight == 0) continue;
        float values[kRowsAtOnce][kChannels] = {};
        BUFSRV_UNROLL
        for (int r = 0; r < kRowsAtOnce; ++r) {
          pixels.Load(params.scene, picture_, rows.of[r], first_ + i, values[r]);
        }
        BUFSRV_UNROLL
        for (int r = 0; r < kRowsAtOnce; ++r) {
          BUFSRV_UNROLL
          for (int c = 0; c < kChannels; ++c) {
            sums[r][c] = std::fma(weight, values[r][c], sums[r][c]);
          }
        }
      }
    });
  }

 private:
  Picture picture_;
  int first_;
  int count_;
  ColumnWeights<float> weights_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_READERS_H_
