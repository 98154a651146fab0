// The commands that talk to a running daemon.
#ifndef BUFSRV_SERVER_ADMIN_H_
#define BUFSRV_SERVER_ADMIN_H_

#include <string>

#include "absl/status/status.h"
#include "common/address.h"

namespace bufsrv::server {

// Returns when the daemon's process has gone.
absl::Status StopDaemon(const Address& address);

absl::Status PrintNames(const Address& address, const std::string& prefix, bool json);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_ADMIN_H_
