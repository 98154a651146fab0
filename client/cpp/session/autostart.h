#ifndef BUFSRV_CLIENT_CPP_SESSION_AUTOSTART_H_
#define BUFSRV_CLIENT_CPP_SESSION_AUTOSTART_H_

#include <string>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::internal {

// Starts a detached daemon that exits when idle, and waits until it is ready. Of callers that race,
// all but one fail, with what the program printed.
absl::Status StartDaemon(const std::string& program, const Address& address);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_AUTOSTART_H_
