// A row is first summed down, which vectorizes along the source's rows, and then across, with a
// pixel's channels in the lanes of one vector.
#include "kernels/cpu/resample.h"

#include <algorithm>

#include "kernels/cpu/batch.h"
#include "kernels/formats.h"

namespace bufsrv::kernels {
namespace {

using Lanes [[gnu::vector_size(4 * kMaxImageChannels)]] = float;

// Writes a window's weights, which add up to 1. Returns the window less any pixels of weight 0 at
// its ends, so that a NaN in those does not reach the result.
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

// Stores the weighted sum of kRows rows in `sums`, or with kAdds adds it to `sums`.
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
  column_weights_.resize(columns_.size() * taps_);
  for (int i = 0; i < std::ssize(columns_); ++i) {
    const Window window = Weigh(x, x.begin() + i, &column_weights_[int64_t{i} * taps_]);
    columns_[i] = {window.begin - begin_, window.end - window.begin};
  }

  sums_.resize((width_ + taps_) * step_ + kMaxImageChannels);
  if (!is_packed_) planes_.resize(width_ * scene.channels);
}

template <typename Format>
void Resampler::SumChannels(int first) {
  const std::byte* const src = picture_.data + first * picture_.row + begin_ * picture_.pixel;
  constexpr auto kAdjacent = kFixed<sizeof(typename Format::Bits)>;
  // A packed row is summed in one pass, and any other row in one pass for each channel.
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

void Resampler::MakeRow(int row, float* out) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return ResampleWithAvx2(row, out);
  }
#endif
  Resample(row, out);
}

}  // namespace bufsrv::kernels
