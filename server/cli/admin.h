// The commands that talk to a running daemon.
#ifndef BUFSRV_SERVER_CLI_ADMIN_H_
#define BUFSRV_SERVER_CLI_ADMIN_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Returns when the daemon's process has gone.
absl::Status StopDaemon(const Address& address);

absl::Status PrintNames(const Address& address, const std::string& prefix, bool json);
absl::Status PrintName(const Address& address, const std::string& name, bool json);
absl::Status PrintDaemon(const Address& address, bool json);

// Goes on after a failure, and reports them all.
absl::Status RemoveNames(const Address& address, const std::vector<std::string>& names);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_ADMIN_H_
