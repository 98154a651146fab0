// Helpers for absl::Status.
#ifndef BUFSRV_COMMON_UTIL_STATUS_H_
#define BUFSRV_COMMON_UTIL_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                           \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

#define BUFSRV_JOIN_EXPANDED(a, b) a##b
#define BUFSRV_JOIN(a, b) BUFSRV_JOIN_EXPANDED(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define BUFSRV_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                               \
  if (!result.ok()) return std::move(result).status();      \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, expression) \
  BUFSRV_ASSIGN_OR_RETURN(BUFSRV_JOIN(result_, __LINE__), target, expression)

namespace bufsrv {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Unavailable(const Parts&... parts) {
  return absl::UnavailableError(absl::StrCat(parts...));
}

// Puts "`what`: " in front of a failure's message.
absl::Status Annotate(absl::string_view what, const absl::Status& status);

template <typename T>
absl::StatusOr<T> Annotate(absl::string_view what, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Annotate(what, result.status());
}

// Runs `body` and returns its result, with "`operation`: " in front of any failure's message.
template <typename Body>
auto Doing(absl::string_view operation, Body body) {
  return Annotate(operation, body());
}

// Turns an errno into a status: PermissionDenied for EACCES and EPERM, ResourceExhausted for a lack
// of memory, disk space or descriptors, and otherwise Unavailable.
absl::Status SystemError(int error_number, absl::string_view what);

// Puts the index of one of a resize's images in front of its failure.
inline absl::Status AboutImage(size_t index, const absl::Status& status) {
  return status.ok() ? status : Annotate(absl::StrCat("image ", index), status);
}

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_STATUS_H_
