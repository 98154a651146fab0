// What a resize does to images, besides changing their size, type and layout.
#ifndef BUFSRV_RESIZING_H_
#define BUFSRV_RESIZING_H_

#include <cstdint>
#include <vector>

namespace bufsrv {

enum class PixelFormat : uint8_t {
  kRgb,   // keeps the channels' order
  kBgr,   // swaps the first channel and the third
  kNv12,  // gives RGB: each chroma sample covers its 2x2 block, and values are clamped to 0..255
};

// As in PyTorch's interpolate(), where the first is "nearest-exact".
enum class Filter : uint8_t { kNearest, kBilinear, kBicubic };

// kContain and kCover scale both sides by one factor, and round each to the nearest whole number, a
// half up, and to at least 1. An odd pixel of padding or of cropping is at the right or the bottom.
enum class Fit : uint8_t {
  kStretch,
  kContain,  // keeps the aspect ratio, centres the image, and pads it with `fill`
  kCover,    // keeps the aspect ratio, and crops the centre
};

enum class ColorMatrix : uint8_t { kBt601, kBt709 };

struct Resizing {
  PixelFormat format = PixelFormat::kRgb;
  Filter filter = Filter::kBilinear;
  // Whether the filter widens when it reduces, as Pillow's does. kNearest ignores it.
  bool antialias = true;
  Fit fit = Fit::kStretch;
  // These two say how NV12 becomes RGB.
  ColorMatrix matrix = ColorMatrix::kBt709;
  bool full_range = false;
  // Each is empty, one number, or one number for each channel of the result. `fill` is in the
  // source's units, and 0 if empty. The value stored is `value * scale + offset`, in float32; an
  // integer result is rounded to nearest, and saturates.
  std::vector<double> fill = {};
  std::vector<double> scale = {};
  std::vector<double> offset = {};
};

}  // namespace bufsrv

#endif  // BUFSRV_RESIZING_H_
