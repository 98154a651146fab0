// The commands that talk to a running daemon.
#ifndef BUFSRV_SERVER_CLI_ADMIN_H_
#define BUFSRV_SERVER_CLI_ADMIN_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Asks the daemon to stop, and returns when its process has gone. DeadlineExceeded if it is still
// running 30 s later.
absl::Status StopDaemon(const Address& address);

absl::Status PrintNames(const Address& address, const std::string& prefix, bool json);
absl::Status PrintName(const Address& address, const std::string& name, bool json);
absl::Status PrintDaemon(const Address& address, bool json);

// Returns when the name's memory on its GPU is free.
absl::Status EvictName(const Address& address, const std::string& name);

// Deletes each name or channel. It goes on after a failure, and reports all the failures together.
absl::Status RemoveNames(const Address& address, const std::vector<std::string>& names);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_ADMIN_H_
