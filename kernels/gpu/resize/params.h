// What the planner tells the kernels that resize.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_PARAMS_H_
#define BUFSRV_KERNELS_GPU_RESIZE_PARAMS_H_

#include "kernels/gpu/params.h"
#include "kernels/plan/scene.h"

namespace bufsrv::kernels {

// A thread of the strip kernel reads this many source rows at once.
inline constexpr int kRowsAtOnce = 4;
// How many blocks of kMaxThreads its registers leave room for on a multiprocessor.
BUFSRV_INLINE constexpr int StripBlocksAtOnce(bool is_staged) { return is_staged ? 3 : 2; }
// A list of up to this many pictures travels in the kernel's parameters.
inline constexpr int kInlinePictures = 16;

// How the source is read. All but the last are versions of the strip kernel.
enum class ResizeRoute : uint8_t {
  kPlanes,   // uint8, each channel on its own, with adjacent pixels
  kTriples,  // uint8, in pixels of 3 bytes
  kQuads,    // uint8, in pixels of 4 bytes, of which 3 or 4 are channels
  kNv12,     // with adjacent pixels
  kDirect,   // any source, straight from device memory
  kArea,     // the area kernel
};

// Where the parts of a strip kernel's shared memory start. The two stages come first.
struct StripMemory {
  uint32_t stage_bytes;  // after its planes come bytes that may be read, with a weight of 0
  uint32_t plane_room;
  uint32_t column_weights;
  uint32_t row_weights;
  uint32_t rows;
  uint32_t lines;
  uint32_t dues;
};

struct ResizeParams {
  BUFSRV_INLINE Placement Place(uint32_t item) const {
    return scene.Place(pictures != nullptr ? pictures : inline_pictures, first_result + item);
  }

  Scene scene;
  ResizeRoute route;
  uint32_t first_result;  // the grid's y counts from here
  // Along the grid's x go the strips of a band, then the bands, then for kPlanes the channels. A
  // strip has one column for each thread. For kArea, a strip is one column and a band one row.
  Divider strips;
  Divider bands;
  int band_rows;
  // Whether a warp's columns are strided by the block's number of warps, or else adjacent.
  bool interleaves;
  StripMemory memory;
  const Picture* pictures;  // in device memory, or null
  Picture inline_pictures[kInlinePictures];
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_PARAMS_H_
