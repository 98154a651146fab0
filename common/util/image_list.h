// Helpers for the list of images that a resize reads, whatever stands for an array in it.
#ifndef BUFSRV_COMMON_UTIL_IMAGE_LIST_H_
#define BUFSRV_COMMON_UTIL_IMAGE_LIST_H_

#include <cstddef>

#include "common/util/status.h"

namespace bufsrv {

// Puts an image's index in front of its failure.
inline absl::Status AboutImage(size_t index, const absl::Status& status) {
  return status.ok() ? status : Annotate(absl::StrCat("image ", index), status);
}

// Calls `visit(array)` for the `pixels` and any `chroma` of each of `images`. It stops at the first
// failure, and returns that with the image named.
template <typename Images, typename Visit>
absl::Status ForEachPlane(const Images& images, Visit visit) {
  for (size_t index = 0; index < images.size(); ++index) {
    const auto& image = images[index];
    absl::Status status = visit(image.pixels);
    if (status.ok() && image.chroma) status = visit(*image.chroma);
    if (!status.ok()) return AboutImage(index, status);
  }
  return absl::OkStatus();
}

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_IMAGE_LIST_H_
