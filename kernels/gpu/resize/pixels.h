// Loads one pixel of any source from device memory, and stores one value of a result.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_PIXELS_H_
#define BUFSRV_KERNELS_GPU_RESIZE_PIXELS_H_

#include "kernels/formats.h"
#include "kernels/gpu/parts.h"
#include "kernels/gpu/resize/params.h"

namespace bufsrv::kernels {

template <typename Format>
struct ChannelPixels {
  // Leaves the values of channels that the scene lacks as they are.
  static BUFSRV_INLINE void Load(const Scene& scene, const Picture& picture, int row, int column,
                                 float* values) {
    const std::byte* const pixel = picture.data + row * picture.row + column * picture.pixel;
    BUFSRV_UNROLL
    for (int c = 0; c < kMaxImageChannels; ++c) {
      if (c > 0 && c >= scene.channels) continue;
      const auto bits = LoadGlobal<typename Format::Bits>(pixel + c * picture.channel);
      values[c] = Format::template Decode<float>(bits);
    }
  }
};

struct Nv12Pixels {
  static BUFSRV_INLINE void Load(const Scene& scene, const Picture& picture, int row, int column,
                                 float* values) {
    const auto sample = [](const std::byte* address) {
      return ColorConversion::Sample(LoadGlobal<uint8_t>(address));
    };
    const std::byte* const chroma =
        picture.chroma + (row >> 1) * picture.chroma_row + (column >> 1) * picture.chroma_pixel;
    const float luma = sample(picture.data + row * picture.row + column * picture.pixel);
    scene.color.Tint(sample(chroma), sample(chroma + picture.channel), values);
    BUFSRV_UNROLL
    for (int c = 0; c < 3; ++c) values[c] = scene.color.Mix(luma, values[c]);
  }
};

// Calls `visit` with the pixel loader for the scene's format and dtype.
template <typename Visit>
BUFSRV_INLINE void WithPixels(const Scene& scene, Visit visit) {
  if (scene.is_nv12) return visit(Nv12Pixels());
  if (scene.dtype == DType::kFloat32) return visit(ChannelPixels<NativeFormat<float>>());
  if (scene.dtype == DType::kFloat16) return visit(ChannelPixels<NarrowFormat<Half, 2>>());
  if (scene.dtype == DType::kUint16) return visit(ChannelPixels<IntegerFormat<uint16_t>>());
  visit(ChannelPixels<IntegerFormat<uint8_t>>());
}

// Adds `weight * value`. A weight of 0 adds nothing, even to a value that is not finite.
BUFSRV_INLINE void AddWeighted(float weight, float value, float& sum) {
  if (weight != 0) sum = std::fma(weight, value, sum);
}

template <typename Format, bool kRounds = false>
struct Brush {
  static BUFSRV_INLINE void Store(std::byte* address, float value) {
    const auto bits = Format::Encode(kRounds ? std::rint(value) : value);
    StoreGlobal(address, static_cast<typename Format::Bits>(bits));
  }
};

// Calls `visit` with the Brush for the canvas's type.
template <typename Visit>
BUFSRV_INLINE void WithBrush(const Canvas& canvas, Visit visit) {
  if (canvas.dtype == DType::kFloat16) return visit(Brush<NarrowFormat<Half, 2>>());
  if (canvas.dtype == DType::kFloat32) return visit(Brush<NativeFormat<float>>());
  if (canvas.dtype == DType::kBFloat16) return visit(Brush<NarrowFormat<Brain, 2>>());
  visit(Brush<IntegerFormat<uint8_t>, true>());
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_PIXELS_H_
