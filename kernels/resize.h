// The kernels' interface for images: colour conversion, crop, resize, letterbox, normalization,
// cast and layout in one pass, on any devices.
#ifndef BUFSRV_KERNELS_RESIZE_H_
#define BUFSRV_KERNELS_RESIZE_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "bufsrv/resizing.h"
#include "kernels/copy.h"

namespace bufsrv::kernels {

// One image, or with one more axis in front, a batch of them. An image is H x W x C, or H x W for
// one channel. In NV12 it is 3H/2 x W; or H x W, with a `chroma` of H/2 x W/2 x 2 or H/2 x W.
struct ImageOperand {
  Operand pixels;
  std::optional<Operand> chroma = {};
};

// What a resize reads. No value in `boxes` or `sources` makes it read outside an image.
struct ResizeInput {
  std::vector<ImageOperand> images;
  std::optional<Operand> boxes = {};    // K x 4 numbers: x0, y0, x1, y1
  std::optional<Operand> sources = {};  // K integers: each box's image
};

// Returns the result's layout, N x C x `height` x `width` in C order, or the failure that Resize()
// would give. It touches no memory.
absl::StatusOr<Layout> ResizedLayout(const ResizeInput& input, int64_t height, int64_t width,
                                     DType dtype, const Resizing& how);

// Resizes into `out`, and returns when that is done. It runs on the GPU of `out`, else on the first
// that an input is on, else on the CPU. It follows no stream, so the caller must first wait for
// earlier GPU work on the arrays. If `out` overlaps an input, the input is read first.
absl::Status Resize(const ResizeInput& input, const Operand& out, const Resizing& how);

// Whether the images and `out` are on one GPU, and `boxes` and `sources` there or on the host.
bool CanQueueResize(const ResizeInput& input, const Operand& out);

// As Resize(), but only queues the work on `stream`, a cudaStream_t. CanQueueResize() must hold.
// Boxes and sources on the host have been read when it returns.
absl::Status ResizeOnStream(const ResizeInput& input, const Operand& out, const Resizing& how,
                            uintptr_t stream);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_RESIZE_H_
