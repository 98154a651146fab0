// The .safetensors format: a length of 8 bytes, that much JSON, and the arrays with no gaps.
#ifndef BUFSRV_COMMON_FILES_SAFETENSORS_H_
#define BUFSRV_COMMON_FILES_SAFETENSORS_H_

#include <map>

#include "common/files/header.h"

namespace bufsrv::files {

// The format's own limit. It serves for an index too.
inline constexpr int64_t kMaxJsonBytes = 100'000'000;

absl::StatusOr<Header> ReadSafetensorsHeader(int64_t file_bytes, ReadAt read);

// Sets each array's position, and returns all that comes before the first.
absl::StatusOr<std::string> WriteSafetensorsHeader(Header& header);

// Reads a sharded checkpoint's index: for each key, its shard's path from the index's folder.
absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(const std::string& text);

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_SAFETENSORS_H_
