// `bufsrv serve`: locks the folder, and sets the daemon's processes up.
#ifndef BUFSRV_SERVER_PROCESS_STARTUP_H_
#define BUFSRV_SERVER_PROCESS_STARTUP_H_

#include "common/wire/address.h"
#include "server/process/options.h"

namespace bufsrv::server {

// Returns when the daemon has stopped. Call it before the process starts any thread.
absl::Status RunDaemon(const Address& address, const DaemonOptions& options);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_STARTUP_H_
