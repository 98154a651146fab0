// What a frame is, as its writer tells its readers: its kind, the fields and the metadata.
// Each list and text has a 16-bit count in front.
#ifndef BUFSRV_COMMON_RING_DESCRIPTION_H_
#define BUFSRV_COMMON_RING_DESCRIPTION_H_

#include <memory>
#include <span>

#include "common/core/bundle_table.h"
#include "common/util/text.h"

namespace bufsrv::ring {

inline constexpr size_t kMaxFrameArrays = 32;
inline constexpr size_t kMaxFrameMetadataBytes = 4096;
// The most that the alignment of a frame's arrays adds to their bytes.
inline constexpr int64_t kMaxPadding = (kMaxFrameArrays - 1) * kBufferAlignment;

struct Description {
  // Describe a frame of one array, or of a bundle. Both give InvalidArgument if the frame is past
  // the limits above.
  static absl::StatusOr<Description> Of(Layout layout, Metadata metadata);
  static absl::StatusOr<Description> Of(absl::Span<const Field> fields, Metadata metadata,
                                        bool untrusted = false);
  // Parses what Write() wrote. It is safe on any bytes, and fails if they are malformed.
  static absl::StatusOr<Description> Read(std::span<const std::byte> bytes);

  // Serializes this into `bytes`, which must be a slot's Ring::description().
  void Write(std::span<std::byte> bytes) const;
  // The arrays' bytes, without padding.
  int64_t payload() const;

  Layout layout;                             // in C order; of a bundle, its bytes
  std::shared_ptr<const BundleTable> table;  // null unless it is a bundle
  Metadata metadata;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_DESCRIPTION_H_
