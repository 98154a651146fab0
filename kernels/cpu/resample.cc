// A row is first summed down, which vectorizes along the source's rows, and then across, with a
// pixel's channels in the lanes of one vector.
#include "kernels/cpu/resample.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>

#include "kernels/formats.h"

namespace bufsrv::kernels {
namespace {

using Lanes [[gnu::vector_size(4 * kMaxImageChannels)]] = float;

template <typename T>
T LoadUnaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Writes a window's weights, which add up to 1. Returns the window without the pixels at its ends
// that have none, so that those spread no NaN.
Window Weigh(const Sampling& sampling, int index, float* weights) {
  Window window = sampling.WindowAt(index);
  while (sampling.Weight(window, window.begin) == 0) ++window.begin;
  while (sampling.Weight(window, window.end - 1) == 0) --window.end;
  const int count = window.end - window.begin;
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += weights[i] = sampling.Weight(window, window.begin + i);
  const auto share = static_cast<float>(1 / sum);
  for (int i = 0; i < count; ++i) weights[i] *= share;
  return window;
}

// Sets `sums` to kRows weighted rows, or with kAdds adds those.
template <typename Format, int kRows, bool kAdds>
void SumFewRows(const std::byte* __restrict src, int64_t row, auto stride, int count,
                const float* __restrict weights, float* __restrict sums) {
  for (int i = 0; i < count; ++i) {
    float sum = kAdds ? sums[i] : 0;
    for (int r = 0; r < kRows; ++r) {
      const auto bits = LoadUnaligned<typename Format::Bits>(src + r * row + i * int64_t{stride});
      sum += weights[r] * Format::template Decode<float>(bits);
    }
    sums[i] = sum;
  }
}

template <typename Format>
void SumRows(const std::byte* src, int64_t row, auto stride, int count,
             const std::vector<float>& weights, float* sums) {
  const auto rows = static_cast<int>(weights.size());
  int done = 2 - rows % 2;
  done == 1 ? SumFewRows<Format, 1, false>(src, row, stride, count, weights.data(), sums)
            : SumFewRows<Format, 2, false>(src, row, stride, count, weights.data(), sums);
  for (; done < rows; done += 2) {
    SumFewRows<Format, 2, true>(src + done * row, row, stride, count, &weights[done], sums);
  }
}

// Adds one row of `pairs` pairs of pixels to three planes.
void AddNv12(const ColorConversion color, const std::byte* __restrict luma, auto pixel,
             const std::byte* __restrict chroma, auto chroma_pixel, auto channel, int pairs,
             float weight, float* __restrict red, float* __restrict green, float* __restrict blue) {
  const auto sample = [](std::byte byte) {
    return ColorConversion::Sample(std::to_integer<uint32_t>(byte));
  };
  for (int64_t i = 0; i < pairs; ++i) {
    float tint[3];
    color.Tint(sample(chroma[i * chroma_pixel]), sample(chroma[i * chroma_pixel + channel]), tint);
    for (int64_t half = 0; half < 2; ++half) {
      const int64_t x = 2 * i + half;
      const float y = sample(luma[x * pixel]);
      red[x] += weight * color.Mix(y, tint[0]);
      green[x] += weight * color.Mix(y, tint[1]);
      blue[x] += weight * color.Mix(y, tint[2]);
    }
  }
}

template <int64_t kValue>
constexpr std::integral_constant<int64_t, kValue> kFixed;

uint64_t FirstBits(int64_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << std::max<int64_t>(count, 0)) - 1;
}

#ifdef __x86_64__
bool HasBytePermutes() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi");
}

// Replaces each byte of `indices` with that one of the 256 `bytes`.
[[gnu::target("avx512bw,avx512vbmi")]] inline __m512i Pick(const __m512i (&bytes)[4],
                                                           __m512i indices) {
  return _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices),
                                _mm512_permutex2var_epi8(bytes[0], indices, bytes[1]),
                                _mm512_permutex2var_epi8(bytes[2], indices, bytes[3]));
}

// Turns one vector for each byte of 64 elements into those elements, in order.
template <int kSize>
[[gnu::target("avx512bw,avx512vbmi")]] inline void Zip(__m512i (&parts)[kSize]) {
  static constexpr auto kAlternating = [] {
    std::array<uint8_t, 128> indices = {};
    for (int i = 0; i < 128; ++i) indices[i] = i / 2 + i % 2 * 64;
    return indices;
  }();
  for (int round = 1; round < kSize; round *= 2) {
    __m512i zipped[kSize];
    for (int i = 0; i < kSize; ++i) {
      zipped[i] = _mm512_permutex2var_epi8(parts[i / 2],
                                           _mm512_loadu_si512(kAlternating.data() + i % 2 * 64),
                                           parts[(i + kSize) / 2]);
    }
    for (int i = 0; i < kSize; ++i) parts[i] = zipped[i];
  }
}
#else
bool HasBytePermutes() { return false; }
#endif

}  // namespace

Resampler::Resampler(const Scene& scene, const Placement& placed)
    : scene_(scene), picture_(placed.picture), y_(placed.y), taps_(placed.x.taps()) {
  const Sampling& x = placed.x;
  const int unit = scene.is_nv12 ? 2 : 1;
  begin_ = x.WindowAt(x.begin()).begin / unit * unit;
  width_ = RoundUp(x.WindowAt(x.end() - 1).end - begin_, unit);
  const int size = ItemSize(scene.dtype);
  is_packed_ = !scene.is_nv12 && (picture_.channel == size || scene.channels == 1) &&
               picture_.pixel % size == 0 && picture_.pixel >= scene.channels * size &&
               picture_.pixel <= kMaxImageChannels * size;
  step_ = is_packed_ ? static_cast<int>(picture_.pixel / size) : scene.channels;

  columns_.resize(x.end() - x.begin());
  if (!copies()) column_weights_.resize(columns_.size() * taps_);
  for (int i = 0; i < std::ssize(columns_); ++i) {
    const Window window = copies() ? x.WindowAt(x.begin() + i)
                                   : Weigh(x, x.begin() + i, &column_weights_[int64_t{i} * taps_]);
    columns_[i] = {window.begin - begin_, window.end - window.begin};
  }
  if (copies()) {
    PlanBlocks();
    return;
  }
  sums_.resize((width_ + taps_) * step_ + kMaxImageChannels);
  if (!is_packed_) planes_.resize(width_ * scene.channels);
}

void Resampler::CopyNearest(int row, std::byte* __restrict out) const {
  const std::byte* const src =
      picture_.data + SourceRow(row) * picture_.row + begin_ * picture_.pixel;
  const int64_t pixel = picture_.pixel;
  const int size = ItemSize(scene_.dtype);
  const int64_t bytes = size * scene_.channels;
  const Column* const columns = columns_.data();
  const int64_t down = StepDown(row);
  // Copies `length` bytes of each pixel, from its `channel` on.
  const auto copy = [&](int channel, int begin, int end, auto length, auto step) {
    const std::byte* const from = src + channel * picture_.channel;
    std::byte* const to = out + channel * size;
    const auto copy_one = [&](int64_t i) {
      std::memcpy(to + i * step, from + columns[i].first * pixel, length);
    };
    constexpr int kGroup = 8;
    int64_t i = begin;
    for (; i + kGroup <= end; i += kGroup) {
      __builtin_prefetch(from + columns[i].first * pixel + down);
#pragma GCC unroll 8
      for (int j = 0; j < kGroup; ++j) copy_one(i + j);
    }
    for (; i < end; ++i) copy_one(i);
  };
  const auto count = static_cast<int>(columns_.size());
  if (is_packed_ && size == 1 && bytes >= 3) {
    // A whole word is quicker, where another pixel follows.
    int words = count;
    while (words > 0 && columns[words - 1].first == width_ - 1) --words;
    bytes == 3 ? copy(0, 0, words, kFixed<4>, kFixed<3>) : copy(0, 0, words, kFixed<4>, kFixed<4>);
    return copy(0, words, count, bytes, bytes);
  }
  WithSize(size, [&](auto length) {
    for (int c = 0; c < scene_.channels; ++c) copy(c, 0, count, length, bytes);
  });
}

template <int kSize, int kChannels>
void Resampler::LookUp(int row, const std::byte* __restrict table,
                       std::byte* __restrict out) const {
  const std::byte* const src =
      picture_.data + SourceRow(row) * picture_.row + begin_ * picture_.pixel;
  std::array<int64_t, kChannels> places;
  std::copy_n(scene_.canvas.channels, kChannels, places.begin());
  const int64_t pixel = picture_.pixel;
  const Column* const columns = columns_.data();
  const int64_t count = std::ssize(columns_);
  const int64_t down = StepDown(row);
  const auto look_up = [=](auto channel, auto step) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const std::byte* const from = src + columns[i].first * pixel;
      if (i % 4 == 0) __builtin_prefetch(from + down);
      for (int64_t c = 0; c < kChannels; ++c) {
        const auto value = std::to_integer<int64_t>(from[c * channel]);
        std::memcpy(out + places[c] + i * step, table + (c * ByteTable::kValues + value) * kSize,
                    kSize);
      }
    }
  };
  picture_.channel == 1 && scene_.canvas.pixel == kSize
      ? look_up(kFixed<1>, kFixed<kSize>)
      : look_up(picture_.channel, scene_.canvas.pixel);
}

void Resampler::PlanBlocks() {
  const int size = ItemSize(scene_.canvas.dtype);
  if (!HasBytePermutes() || scene_.dtype != DType::kUint8 || size > 4 ||
      scene_.canvas.pixel != size || picture_.pixel <= 0) {
    return;
  }
  // A block costs about as much as this many columns, one at a time.
  constexpr int kLeastColumns = 8;
  const auto count = static_cast<int>(columns_.size());
  if (CeilDiv(width_ * picture_.pixel, int64_t{256}) * kLeastColumns > count) return;
  for (int i = 0; i < count;) {
    Block& block = blocks_.emplace_back(Block{{}, {}, columns_[i].first * picture_.pixel, 0});
    int64_t bytes = 0;
    for (; i < count && block.count < std::ssize(block.picks); ++i) {
      const int64_t pick = columns_[i].first * picture_.pixel - block.offset;
      if (pick > UINT8_MAX) break;
      block.picks[block.count++] = static_cast<uint8_t>(pick);
      bytes = pick + 1;
    }
    for (int part = 0; part < 4; ++part) block.masks[part] = FirstBits(bytes - 64 * part);
  }
}

#ifdef __x86_64__
template <int kSize>
[[gnu::target("avx512bw,avx512vbmi")]] void Resampler::LookUpBlocks(int row,
                                                                    const std::byte* planes,
                                                                    std::byte* out) const {
  const std::byte* const src =
      picture_.data + SourceRow(row) * picture_.row + begin_ * picture_.pixel;
  const int64_t down = StepDown(row);
  const int64_t out_down = scene_.canvas.row;
  for (int c = 0; c < scene_.channels; ++c) {
    __m512i table[kSize][4];
    std::memcpy(table, planes + c * sizeof table, sizeof table);
    const std::byte* const from = src + c * picture_.channel;
    std::byte* to = out + scene_.canvas.channels[c];
    for (const Block& block : blocks_) {
      __m512i bytes[4];
      for (int64_t part = 0; part < 4; ++part) {
        bytes[part] = _mm512_maskz_loadu_epi8(block.masks[part], from + block.offset + 64 * part);
        __builtin_prefetch(from + block.offset + 64 * part + down);
      }
      const __m512i values = Pick(bytes, _mm512_loadu_si512(block.picks.data()));
      __m512i parts[kSize];
      for (int part = 0; part < kSize; ++part) parts[part] = Pick(table[part], values);
      Zip(parts);
      const int64_t length = int64_t{block.count} * kSize;
      for (int64_t part = 0; part < kSize; ++part) {
        _mm512_mask_storeu_epi8(to + 64 * part, FirstBits(length - 64 * part), parts[part]);
        __builtin_prefetch(to + 64 * part + out_down);
      }
      to += length;
    }
  }
}
#endif

void Resampler::LookUpRow(int row, const ByteTable& table, std::byte* out) const {
  WithSize(ItemSize(scene_.canvas.dtype), [&](auto size) {
#ifdef __x86_64__
    if constexpr (size <= 4) {
      if (!blocks_.empty()) return LookUpBlocks<size>(row, table.planes.data(), out);
    }
#endif
    const std::byte* const elements = table.elements.data();
    if (scene_.channels == 1) return LookUp<size, 1>(row, elements, out);
    if (scene_.channels == 3) return LookUp<size, 3>(row, elements, out);
    LookUp<size, 4>(row, elements, out);
  });
}

template <typename Format>
void Resampler::SumChannels(int first) {
  const std::byte* const src = picture_.data + first * picture_.row + begin_ * picture_.pixel;
  constexpr auto kAdjacent = kFixed<sizeof(typename Format::Bits)>;
  // A packed row is one line, and otherwise each channel is.
  const int count = is_packed_ ? (width_ - 1) * step_ + scene_.channels : width_;
  for (int c = 0; c < (is_packed_ ? 1 : scene_.channels); ++c) {
    const std::byte* const line = src + c * picture_.channel;
    float* const sums = is_packed_ ? sums_.data() : &planes_[c * width_];
    is_packed_ || picture_.pixel == kAdjacent
        ? SumRows<Format>(line, picture_.row, kAdjacent, count, row_weights_, sums)
        : SumRows<Format>(line, picture_.row, picture_.pixel, count, row_weights_, sums);
  }
}

void Resampler::SumNv12(int first) {
  std::ranges::fill(planes_, 0);
  float* const red = planes_.data();
  for (int row = first; row < first + std::ssize(row_weights_); ++row) {
    const auto add = [&](auto pixel, auto chroma_pixel, auto channel) {
      AddNv12(scene_.color, picture_.data + row * picture_.row + begin_ * pixel, pixel,
              picture_.chroma + row / 2 * picture_.chroma_row + begin_ / 2 * chroma_pixel,
              chroma_pixel, channel, width_ / 2, row_weights_[row - first], red, red + width_,
              red + 2 * width_);
    };
    picture_.pixel == 1 && picture_.chroma_pixel == 2 && picture_.channel == 1
        ? add(kFixed<1>, kFixed<2>, kFixed<1>)
        : add(picture_.pixel, picture_.chroma_pixel, picture_.channel);
  }
}

void Resampler::Interleave() {
  const auto interleave = [width = int64_t{width_}](auto channels, const float* __restrict planes,
                                                    float* __restrict sums) {
    for (int64_t x = 0; x < width; ++x) {
      for (int c = 0; c < channels; ++c) sums[x * channels + c] = planes[c * width + x];
    }
  };
  if (step_ == 1) return interleave(kFixed<1>, planes_.data(), sums_.data());
  if (step_ == 3) return interleave(kFixed<3>, planes_.data(), sums_.data());
  interleave(kFixed<4>, planes_.data(), sums_.data());
}

// With a kTaps of 0, each column has its own count. Lanes beyond the channels hold the next pixel's
// values, and what they store is overwritten.
template <int kTaps>
void Resampler::SumAcross(float* __restrict out) const {
  const auto scale = LoadUnaligned<Lanes>(scene_.canvas.scale);
  const auto offset = LoadUnaligned<Lanes>(scene_.canvas.offset);
  const int64_t step = step_;
  const int64_t taps = taps_;
  const int64_t channels = scene_.channels;
  const float* const sums = sums_.data();
  const float* weights = column_weights_.data();
  for (const auto [first, own_count] : columns_) {
    const int count = kTaps > 0 ? kTaps : own_count;
    const auto term = [&, src = sums + first * step](int i) {
      return weights[i] * LoadUnaligned<Lanes>(src + i * step);
    };
    Lanes even = term(count - 1);
    Lanes odd = count % 2 == 0 ? term(count - 2) : Lanes{};
    for (int i = 0; i + 2 < count; i += 2) {
      even += term(i);
      odd += term(i + 1);
    }
    const Lanes value = (even + odd) * scale + offset;
    std::memcpy(out, &value, sizeof value);
    out += channels;
    weights += taps;
  }
}

void Resampler::Resample(int row, float* out) {
  row_weights_.resize(y_.taps());
  const Window window = Weigh(y_, row, row_weights_.data());
  row_weights_.resize(window.end - window.begin);
  if (scene_.is_nv12) {
    SumNv12(window.begin);
  } else if (scene_.dtype == DType::kUint8) {
    SumChannels<IntegerFormat<uint8_t>>(window.begin);
  } else if (scene_.dtype == DType::kUint16) {
    SumChannels<IntegerFormat<uint16_t>>(window.begin);
  } else if (scene_.dtype == DType::kFloat16) {
    SumChannels<NarrowFormat<Half, 2>>(window.begin);
  } else {
    SumChannels<NativeFormat<float>>(window.begin);
  }
  if (!is_packed_) Interleave();
  // Integers are finite, so a weight of 0 does no harm.
  if (IsInteger(scene_.dtype) && taps_ == 2) return SumAcross<2>(out);
  if (IsInteger(scene_.dtype) && taps_ == 4) return SumAcross<4>(out);
  SumAcross<0>(out);
}

#ifdef __x86_64__
[[gnu::target("avx2,fma"), gnu::flatten]] void Resampler::ResampleWithAvx2(int row, float* out) {
  Resample(row, out);
}
#endif

void Resampler::MakeRow(int row, std::byte* out) {
  if (copies()) return CopyNearest(row, out);
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return ResampleWithAvx2(row, reinterpret_cast<float*>(out));
  }
#endif
  Resample(row, reinterpret_cast<float*>(out));
}

}  // namespace bufsrv::kernels
