// Which source pixels make each pixel of a resized image, and with what weights, on the CPU and the
// GPU. Coordinates are float32 and use PyTorch's formulas, so that they round as in PyTorch.
#ifndef BUFSRV_KERNELS_PLAN_SAMPLING_H_
#define BUFSRV_KERNELS_PLAN_SAMPLING_H_

#include <cmath>

#include "bufsrv/resizing.h"
#include "kernels/portable.h"

namespace bufsrv::kernels {

// The source pixels [begin, end) that make one index of the result. There is at least one, and all
// are in the image. Neither bound goes down as the index goes up.
struct Window {
  int begin;
  int end;
  float centre;
};

// How many source pixels a filter takes along an axis, until antialiasing widens it.
BUFSRV_INLINE constexpr int TapsOf(Filter filter) {
  return filter == Filter::kNearest ? 1 : filter == Filter::kBilinear ? 2 : 4;
}

// One axis of one resized image. The result's indices [begin(), end()) show the image, and the rest
// are padding.
class Sampling {
 public:
  Sampling() = default;
  // The range [start, start + length) of an axis of `size` pixels becomes `scaled` pixels, which
  // are centred on the result's `result_size`.
  BUFSRV_INLINE Sampling(Filter filter, bool antialias, int size, float start, float length,
                         int scaled, int result_size)
      : filter_(filter),
        antialias_(antialias && filter != Filter::kNearest),
        size_(size),
        begin_(Max(result_size - scaled, 0) / 2),
        end_(begin_ + Min(scaled, result_size)),
        start_(start),
        scale_(length / static_cast<float>(scaled)) {
    const int cropped = Max(scaled - result_size, 0) / 2;
    shift_ = static_cast<float>(cropped - begin_) + 0.5F;
    const float widening = is_wide() ? scale_ : 1;
    const float width = static_cast<float>(TapsOf(filter)) * widening;
    narrowing_ = filter == Filter::kNearest ? 0 : 1 / widening;
    reach_ = width / 2;
    taps_ = static_cast<int>(std::ceil(width));
  }

  BUFSRV_INLINE int begin() const { return begin_; }
  BUFSRV_INLINE int end() const { return end_; }
  // Source pixels for each of the result's.
  BUFSRV_INLINE float scale() const { return scale_; }
  // Whether antialiasing has widened the filter. A source pixel is then in at most TapsOf()
  // windows.
  BUFSRV_INLINE bool is_wide() const { return antialias_ && scale_ > 1; }
  // The most pixels that a window has.
  BUFSRV_INLINE int taps() const { return Min(taps_, size_); }

  BUFSRV_INLINE Window WindowAt(int index) const {
    const float centre = Min(std::fma(static_cast<float>(index) + shift_, scale_, start_),
                             static_cast<float>(size_));
    const auto first = static_cast<int>(std::floor(centre - (reach_ - 0.5F)));
    const auto end = static_cast<int>(std::floor(centre + (reach_ + 0.5F)));
    return {Min(Max(first, 0), size_ - 1), Max(Min(Min(end, first + taps_), size_), 1), centre};
  }

  // The weight of a source pixel, at most about 1. The caller divides by the window's sum. kTaps is
  // TapsOf() the filter, or 2 for kNearest, or 0 if the filter is not known at compile time.
  template <int kTaps = 0>
  BUFSRV_INLINE float Weight(const Window& window, int pixel) const {
    const float distance = (static_cast<float>(pixel) + 0.5F - window.centre) * narrowing_;
    if (kTaps == 2 || (kTaps == 0 && filter_ != Filter::kBicubic)) {
      return Max(1 - std::fabs(distance), 0.0F);
    }
    const float slope = antialias_ ? -0.5F : -0.75F;
    float weight = Cubic(distance, slope);
    if (antialias_) return weight;
    // PyTorch's plain bicubic repeats the pixels at the edges, where Pillow's leaves the rest out.
    if (pixel == 0) weight += Cubic(distance - 1, slope) + Cubic(distance - 2, slope);
    if (pixel == size_ - 1) weight += Cubic(distance + 1, slope) + Cubic(distance + 2, slope);
    return weight;
  }

 private:
  // Keys' kernel, with that slope at a distance of 1.
  static BUFSRV_INLINE float Cubic(float distance, float slope) {
    const float x = Min(std::fabs(distance), 2.0F);
    const float inner = ((slope + 2) * x - (slope + 3)) * x * x + 1;
    const float outer = (((x - 5) * x + 8) * x - 4) * slope;
    return x < 1 ? inner : outer;
  }

  Filter filter_ = {};
  bool antialias_ = false;
  int size_ = 0;
  int begin_ = 0;
  int end_ = 0;
  int taps_ = 0;
  float start_ = 0;
  float scale_ = 0;
  float shift_ = 0;  // from an index to its centre in the scaled range
  float reach_ = 0;
  float narrowing_ = 0;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_PLAN_SAMPLING_H_
