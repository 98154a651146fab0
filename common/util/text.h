// Checks and formats text that users supply or read.
#ifndef BUFSRV_COMMON_UTIL_TEXT_H_
#define BUFSRV_COMMON_UTIL_TEXT_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace bufsrv {

inline constexpr size_t kMaxNameBytes = 1024;
// Enough for a checkpoint's, which may have a thumbnail or a list of its training data.
inline constexpr size_t kMaxMetadataBytes = size_t{4} << 20;

using Metadata = std::map<std::string, std::string>;

bool IsUtf8(absl::string_view text);
// InvalidArgument unless `name` is 1 to kMaxNameBytes of UTF-8, without control characters.
absl::Status CheckName(absl::string_view name);
absl::Status CheckMetadata(const Metadata& metadata, size_t limit = kMaxMetadataBytes);
absl::Status CheckTimeout(absl::Duration timeout);

// Makes any bytes safe for a terminal or a log line, by escaping control characters, characters
// that reorder text, and whatever is not UTF-8.
std::string Printable(absl::string_view text);
// Printable, shortened if long, and in quotes: for messages.
std::string Quote(absl::string_view text);
// As Quote(), but not shortened, since a path's end matters most.
std::string QuotePath(absl::string_view path);

// For a message about a wait that has run out: "within 1.5s", or after a poll "so far".
std::string Within(absl::Duration timeout);

// "512 B", "1.5 GiB".
std::string FormatBytes(int64_t bytes);
// "4096", "8G", "8GiB", "1.5 gb". Every unit is a power of 1,024.
absl::StatusOr<int64_t> ParseBytes(absl::string_view text);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_TEXT_H_
