// Helpers for starting other processes.
#ifndef BUFSRV_COMMON_UTIL_SPAWNING_H_
#define BUFSRV_COMMON_UTIL_SPAWNING_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/util/fd.h"

namespace bufsrv {

// Returns the path of this process's executable, or an empty string if /proc does not give it.
std::string OwnExecutable();

// Returns an argv for exec or posix_spawn. It points into `words`, and ends with a null.
std::vector<char*> AsArgv(std::vector<std::string>& words);

struct Pipe {
  Fd reading;
  Fd writing;
};
// Returns a pipe whose ends are closed on exec.
absl::StatusOr<Pipe> MakePipe();

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_SPAWNING_H_
