// From camera frames to a model's input in one pass, in this process. No daemon is needed.
#ifndef BUFSRV_IMAGES_H_
#define BUFSRV_IMAGES_H_

#include <optional>
#include <utility>

#include "absl/types/span.h"
#include "bufsrv/array.h"
#include "bufsrv/export.h"
#include "bufsrv/resizing.h"

namespace bufsrv {

// One image, or with one more axis in front, a batch of them. An image is H x W x C, or H x W for
// one channel, with any strides. It is uint8, uint16, float16 or float32, with 1, 3 or 4 channels.
// In NV12 it is uint8: 3H/2 x W; or H x W, with a `chroma` of H/2 x W/2 x 2 or H/2 x W. A list
// of NV12 images that also fits as y, uv, y, uv... is refused: if they are whole frames, make one
// of them a batch.
struct Image {
  // NOLINTNEXTLINE(google-explicit-constructor): a list of Arrays is a list of images.
  Image(Array pixels, std::optional<Array> chroma = {})
      : pixels(std::move(pixels)), chroma(std::move(chroma)) {}

  Array pixels;
  std::optional<Array> chroma;
};

// The parts of the images that a resize takes; by default, all of each. A box is clipped to its
// image. One that is empty or not finite, or has no such image, gives Resizing::fill.
struct Crops {
  std::optional<Array> boxes = {};    // K x 4 numbers: x0, y0, x1, y1
  std::optional<Array> sources = {};  // K integers: each box's image; by default box k's is image k
};

// Resizes each image, or each box, into `out`, which is N x C x H x W with any strides. The images
// may differ in size, and the arrays may be on any devices.
//
// Given a stream, and the images and `out` on one GPU, it only queues the work on that stream. The
// crops must then be on that GPU, where the host never reads them, or on the host, where they have
// been read when it returns. Otherwise it waits for the work that `stream` names, and returns when
// the resize is done.
//
// InvalidArgument if `out` is read-only, or if the shapes, the dtypes and `how` do not fit.
BUFSRV_EXPORT absl::Status Resize(absl::Span<const Image> images, const Array& out,
                                  const Resizing& how = {}, const Crops& crops = {},
                                  Stream stream = {});

}  // namespace bufsrv

#endif  // BUFSRV_IMAGES_H_
