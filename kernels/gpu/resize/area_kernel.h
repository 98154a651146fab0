// For reductions too large for the strip kernel: a whole block makes one pixel of the result. It
// takes any source and any scale.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_AREA_KERNEL_H_
#define BUFSRV_KERNELS_GPU_RESIZE_AREA_KERNEL_H_

#include "kernels/gpu/resize/pixels.h"

namespace bufsrv::kernels {

// What one thread has added up. Shared memory has one for each.
struct AreaSums {
  float values[kMaxImageChannels];
  float weight;
};

// kTaps is as for the strip kernel.
template <int kTaps>
class AreaKernel {
 public:
  using Params = ResizeParams;
  using Sums = AreaSums;
  static constexpr int kBlocksAtOnce = 2;

  // Returns how many steps follow, as the strip kernel's does.
  BUFSRV_INLINE int Prepare(const Params& params, const Thread& thread) {
    const Placement placed = params.Place(thread.item);
    uint32_t index = thread.block;
    const auto column = static_cast<int>(params.strips.Split(index));
    const auto row = static_cast<int>(index);
    const Canvas& canvas = params.scene.canvas;
    dst_ = canvas.data + (params.first_result + thread.item) * canvas.item + row * canvas.row +
           column * canvas.pixel;
    is_padding_ = row < placed.y.begin() || row >= placed.y.end() || column < placed.x.begin() ||
                  column >= placed.x.end();
    if (is_padding_) return 1;

    const Window across = placed.x.WindowAt(column);
    const Window down = placed.y.WindowAt(row);
    Sums sums = {};
    WithPixels(params.scene, [&](auto pixels) {
      BUFSRV_ROLLED
      for (int x = across.begin + static_cast<int>(thread.index % kWarp); x < across.end;
           x += kWarp) {
        Sums line = {};
        BUFSRV_UNROLL_SOME
        for (int y = down.begin + static_cast<int>(thread.index / kWarp); y < down.end;
             y += kMaxThreads / kWarp) {
          Sums pixel = {{}, 1};
          pixels.Load(params.scene, placed.picture, y, x, pixel.values);
          Add(placed.y.Weight<kTaps>(down, y), pixel, line);
        }
        Add(placed.x.Weight<kTaps>(across, x), line, sums);
      }
    });
    reinterpret_cast<Sums*>(thread.shared)[thread.index] = sums;
    return 1;
  }

  BUFSRV_INLINE void Step(const Params& params, const Thread& thread, int /*step*/) const {
    const uint32_t c = thread.index;
    if (static_cast<int>(c) >= params.scene.channels) return;
    const Canvas& canvas = params.scene.canvas;
    float value = canvas.fill[c];
    if (!is_padding_) {
      const auto* const all = reinterpret_cast<const Sums*>(thread.shared);
      float sum = 0;
      float weight = 0;
      for (uint32_t i = 0; i < thread.count; ++i) {
        sum += all[i].values[c];
        weight += all[i].weight;
      }
      value = std::fma(sum / weight, canvas.scale[c], canvas.offset[c]);
    }
    WithBrush(canvas, [&](auto brush) { brush.Store(dst_ + canvas.channels[c], value); });
  }

 private:
  static BUFSRV_INLINE void Add(float weight, const Sums& part, Sums& sums) {
    BUFSRV_UNROLL
    for (int c = 0; c < kMaxImageChannels; ++c) AddWeighted(weight, part.values[c], sums.values[c]);
    AddWeighted(weight, part.weight, sums.weight);
  }

  std::byte* dst_;
  bool is_padding_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_AREA_KERNEL_H_
