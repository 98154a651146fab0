#include "common/util/status.h"

#include <cerrno>
#include <string>
#include <system_error>

namespace bufsrv {

absl::Status Annotate(absl::string_view what, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(what, ": ", status.message())};
}

absl::Status SystemError(int error_number, absl::string_view what) {
  const std::string message =
      absl::StrCat(what, ": ", std::generic_category().message(error_number));
  switch (error_number) {
    case EACCES:
    case EPERM:
      return absl::PermissionDeniedError(message);
    case EMFILE:
    case ENFILE:
      return absl::ResourceExhaustedError(message + " (no file descriptors left; see `ulimit -n`)");
    case EFBIG:
      return absl::ResourceExhaustedError(message + " (see `ulimit -f`)");
    case ENOMEM:
    case ENOSPC:
    case EDQUOT:
      return absl::ResourceExhaustedError(message);
    default:
      return absl::UnavailableError(message);
  }
}

}  // namespace bufsrv
