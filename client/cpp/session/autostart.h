#ifndef BUFSRV_CLIENT_CPP_SESSION_AUTOSTART_H_
#define BUFSRV_CLIENT_CPP_SESSION_AUTOSTART_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/wire/address.h"

namespace bufsrv::internal {

// Runs the bufsrv command, whose path is the first word, and waits for it. Returns its standard
// output. If it fails, the result is Unavailable, with its standard error as the message.
absl::StatusOr<std::string> RunCommand(std::vector<std::string> words);

// Starts a detached daemon that exits when idle, and waits until it is ready. Of callers that race,
// all but one fail, with what the program printed.
absl::Status StartDaemon(const std::string& program, const Address& address);

// Whether the process has the arguments that StartDaemon() gives. Libraries of all versions give
// the same, so that they recognize each other's daemons.
bool WasStartedByLibrary(pid_t daemon, const Address& address);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_AUTOSTART_H_
