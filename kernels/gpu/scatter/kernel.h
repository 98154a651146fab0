// Permutes large dense arrays whose sizes suit the tile kernel badly: odd, short or many axes.
//
// Threads read along the source's lines, and put each element where it belongs in shared memory,
// which is laid out like the destination. Then they copy the runs out in whole sectors. Shared
// memory holds the narrower of the two types, so a cast that widens comes last, and others first.
// Tables of the tile's lines and runs hide how many axes those have.
#ifndef BUFSRV_KERNELS_GPU_SCATTER_KERNEL_H_
#define BUFSRV_KERNELS_GPU_SCATTER_KERNEL_H_

#include "kernels/gpu/scatter/reader.h"
#include "kernels/gpu/scatter/writer.h"

namespace bufsrv::kernels {

template <int kFrom, int kTo, bool kBits>
class ScatterKernel {
 public:
  // Fills in the tables. Returns how many steps follow, each after a barrier.
  BUFSRV_INLINE int Prepare(const ScatterParams& params, const Thread& thread) {
    const Place origin = Origin(params.common, thread);
    uint32_t index = thread.block;
    const TileOrder::Tile tile = params.order.Split(index);
    const uint32_t along = tile.along * params.along.step;
    const uint32_t across = tile.across * params.across.step;
    if (across >= params.across.size) return 0;
    Place place = origin;
    Locate<1>(params.common.grid, &index, &place);
    const Corner corner = {.own_along = along,
                           .own_across = across,
                           .first_along = Min(along, params.along.size - params.along.count),
                           .first_across = Min(across, params.across.size - params.across.count)};
    reader_.Prepare(params, thread, corner, place.src, Readable(params.common, origin));
    writer_.Prepare(params, thread, corner, place.dst);
    return 2;
  }

  BUFSRV_INLINE void Step(const ScatterParams& params, const Thread& thread, int step) const {
    step == 0 ? reader_.Scatter(params, thread) : writer_.Store(params, thread);
  }

 private:
  ScatterReader<kFrom, kTo, kBits> reader_;
  ScatterWriter<kFrom, kTo, kBits> writer_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_SCATTER_KERNEL_H_
