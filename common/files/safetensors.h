// The .safetensors format: a length of 8 bytes, that much JSON, and the arrays with no gaps.
#ifndef BUFSRV_COMMON_FILES_SAFETENSORS_H_
#define BUFSRV_COMMON_FILES_SAFETENSORS_H_

#include <map>

#include "common/files/header.h"

namespace bufsrv::files {

// The format's own limit on a header's size. We apply it to a sharded index too.
inline constexpr int64_t kMaxJsonBytes = 100'000'000;

absl::StatusOr<Header> ReadSafetensorsHeader(int64_t file_bytes, ReadAt read);

// Sets each array's `position` in `header`, and returns the file's bytes up to the first array.
absl::StatusOr<std::string> WriteSafetensorsHeader(Header& header);

// Reads a sharded checkpoint's index: for each key, its shard's path from the index's folder.
absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(const std::string& text);

// InvalidArgument if metadata whose keys and values have that many bytes is too long to load.
absl::Status CheckFileMetadataBytes(size_t bytes);

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_SAFETENSORS_H_
