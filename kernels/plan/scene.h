// A resize that has been checked, as plain data that the CPU and the GPU both read.
#ifndef BUFSRV_KERNELS_PLAN_SCENE_H_
#define BUFSRV_KERNELS_PLAN_SCENE_H_

#include "bufsrv/dtype.h"
#include "kernels/plan/sampling.h"

namespace bufsrv::kernels {

inline constexpr int kMaxImageChannels = 4;

// Where one source image lies. Strides are in bytes.
struct Picture {
  const std::byte* data;
  const std::byte* chroma;  // null unless it is NV12
  int64_t row;
  int64_t pixel;
  int64_t channel;  // in NV12, from U to V
  int64_t chroma_row;
  int64_t chroma_pixel;
  int32_t height;
  int32_t width;
};

// One image of the result: its source, and how that is sampled. If it is all padding, `y` is empty
// and the rest is unset.
struct Placement {
  Picture picture;
  Sampling x;
  Sampling y;
};

// Turns Y, U and V into R, G and B, clamped to 0..1.
struct ColorConversion {
  BUFSRV_INLINE void Tint(float u, float v, float* tint) const {
    tint[0] = std::fma(v, red_v, bias[0]);
    tint[1] = std::fma(u, green_u, std::fma(v, green_v, bias[1]));
    tint[2] = std::fma(u, blue_u, bias[2]);
  }
  BUFSRV_INLINE float Mix(float y, float tint) const {
#ifdef __CUDA_ARCH__
    return __saturatef(std::fma(y, luma, tint));
#else
    return Min(Max(std::fma(y, luma, tint), 0.0F), 1.0F);
#endif
  }
  // Returns a byte as the two functions above take it: 1 + byte / 256. A GPU computes that in one
  // fast instruction, where a cast is slow.
  static BUFSRV_INLINE float Sample(uint32_t byte) {
    return BitCast<float>((byte << 15) + 0x3F800000);
  }

  float luma;
  float red_v;
  float green_u;
  float green_v;
  float blue_u;
  float bias[3];
};

// The result. Its channels are listed in the order of the source's.
struct Canvas {
  std::byte* data;
  int64_t item;
  int64_t row;
  int64_t pixel;
  int64_t channels[kMaxImageChannels];  // how far each is from `data`; the first is 0
  float scale[kMaxImageChannels];
  float offset[kMaxImageChannels];
  float fill[kMaxImageChannels];  // scaled already
  int32_t height;
  int32_t width;
  DType dtype;
};

struct Scene {
  // Places the result's image `index`. `pictures` has one entry if `is_batch`, else one for each
  // image. The boxes and the sources may hold anything.
  BUFSRV_INLINE Placement Place(const Picture* pictures, int64_t index) const {
    const int64_t image = sources != nullptr ? sources[index] : index;
    Placement placed = {};
    if (image < 0 || image >= images) return placed;
    Picture& picture = placed.picture = pictures[is_batch ? 0 : image];
    if (is_batch) {
      picture.data += image * step;
      picture.chroma += image * chroma_step;
    }
    float box[] = {0, 0, static_cast<float>(picture.width), static_cast<float>(picture.height)};
    if (boxes != nullptr && !ClipBox(index, box)) return placed;

    const float width = box[2] - box[0];
    const float height = box[3] - box[1];
    int scaled_width = canvas.width;
    int scaled_height = canvas.height;
    if (fit != Fit::kStretch) {
      // In doubles the products are exact, so ties round consistently.
      const double across = static_cast<double>(width) * canvas.height;
      const double down = static_cast<double>(height) * canvas.width;
      const bool width_fits = (across > down) == (fit == Fit::kContain);
      const double other = (width_fits ? down : across) / (width_fits ? width : height);
      constexpr double kLongest = 1 << 30;
      (width_fits ? scaled_height : scaled_width) =
          Max(static_cast<int>(Min(other + 0.5, kLongest)), 1);
    }
    placed.x = {filter, antialias, picture.width, box[0], width, scaled_width, canvas.width};
    placed.y = {filter, antialias, picture.height, box[1], height, scaled_height, canvas.height};
    return placed;
  }

  // Narrows `box` to the box `index`. False if that leaves nothing, or the box is not finite.
  BUFSRV_INLINE bool ClipBox(int64_t index, float* box) const {
    bool is_finite = true;
    BUFSRV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float edge = boxes[4 * index + i];
      is_finite &= std::isfinite(edge);
      box[i] = i < 2 ? Max(box[i], edge) : Min(box[i], edge);
    }
    return is_finite && box[0] < box[2] && box[1] < box[3];
  }

  int64_t images;
  int64_t results;
  // A batch's images share one Picture, at the byte strides below.
  bool is_batch;
  int64_t step;
  int64_t chroma_step;
  DType dtype;
  int channels;  // of the result
  bool is_nv12;
  ColorConversion color;

  // Either may be null. They must not change while the scene is in use.
  const float* boxes;
  const int64_t* sources;

  Filter filter;
  bool antialias;
  Fit fit;
  Canvas canvas;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_PLAN_SCENE_H_
