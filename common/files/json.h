#ifndef BUFSRV_COMMON_FILES_JSON_H_
#define BUFSRV_COMMON_FILES_JSON_H_

#include <string>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"

namespace bufsrv::files {

// A list or an object is visited before its items. kOther is any other number, a bool or null.
enum class JsonKind : uint8_t { kObject, kList, kOther };
using JsonValue = std::variant<JsonKind, uint64_t, std::string>;
// The keys that lead to a value. Each list on the way adds an empty one.
using JsonPath = absl::Span<const std::string>;

inline bool Is(const JsonValue& value, JsonKind kind) { return value == JsonValue(kind); }

// Visits each value in order, and stops at the first failure. Builds no tree, so the longest string
// in `text` bounds the memory used.
absl::Status WalkJson(const std::string& text,
                      absl::FunctionRef<absl::Status(JsonPath, const JsonValue&)> visit);

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_JSON_H_
