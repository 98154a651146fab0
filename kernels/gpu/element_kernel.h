// The fallback: any strides and any cast, an element at a time.
#ifndef BUFSRV_KERNELS_GPU_ELEMENT_KERNEL_H_
#define BUFSRV_KERNELS_GPU_ELEMENT_KERNEL_H_

#include "kernels/gpu/convert.h"

namespace bufsrv::kernels {

class ElementKernel {
 public:
  using Params = ElementParams;
  static constexpr int kPerThread = 4;

  static BUFSRV_INLINE bool NeedsBarrier(const Params& params) {
    return SharesTable(params.common.scaling);
  }

  BUFSRV_INLINE void Prepare(const Params& params, const Thread& thread) {
    ShareTable(params.common.scaling, thread);
  }

  BUFSRV_INLINE void Finish(const Params& params, const Thread& thread) {
    const Common& common = params.common;
    const uint32_t first = thread.block * thread.count * kPerThread + thread.index;
    uint32_t indices[kPerThread];
    Place places[kPerThread];
    BUFSRV_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      indices[i] = first + i * thread.count;
      places[i] = Origin(common, thread);
    }
    Locate<kPerThread>(common.grid, indices, places);

    uint64_t in[kPerThread] = {};
    WithSize(common.cast.from_size, [&](auto size) {
      using W = Word<decltype(size)::value>;
      BUFSRV_UNROLL
      for (int i = 0; i < kPerThread; ++i) {
        if (first + i * thread.count >= params.count) continue;
        in[i] = LoadGlobal<W>(places[i].src);
        // A complex number is zero only if both parts are.
        if (common.cast.from_pair) in[i] |= LoadGlobal<W>(places[i].src + sizeof(W));
      }
    });
    // Bits pass as a cast from uint64 to uint64.
    uint64_t out[kPerThread];
    const auto scaler_of = [&](int i) {
      return Scaler(common.scaling, thread, places[i].position);
    };
    CastGroups<kAnySize, kAnySize, false, kPerThread, 1>(common, places, scaler_of, in, out);
    WithSize(common.cast.to_size, [&](auto size) {
      using W = Word<decltype(size)::value>;
      BUFSRV_UNROLL
      for (int i = 0; i < kPerThread; ++i) {
        if (first + i * thread.count >= params.count) continue;
        StoreGlobal(places[i].dst, static_cast<W>(out[i]));
        if (common.cast.to_pair) StoreGlobal(places[i].dst + sizeof(W), W{0});
      }
    });
  }
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_ELEMENT_KERNEL_H_
