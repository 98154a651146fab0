// `bufsrv serve`: locks the folder, and sets the daemon's processes up.
#ifndef BUFSRV_SERVER_PROCESS_STARTUP_H_
#define BUFSRV_SERVER_PROCESS_STARTUP_H_

#include <optional>
#include <string>
#include <vector>

#include "common/wire/address.h"
#include "server/store/store.h"

namespace bufsrv::server {

// The flags of `bufsrv serve`.
struct DaemonOptions {
  Store::Options store;
  absl::Duration idle_exit = absl::InfiniteDuration();
  std::optional<std::vector<std::string>> devices;  // as --devices lists them
  std::optional<gid_t> group;
  std::optional<int> metrics_port;
  std::string log_level = "info";
  bool detach = false;
  bool supervised = false;
};

// Returns when the daemon has stopped. Call it before the process starts any thread.
absl::Status RunDaemon(const Address& address, const DaemonOptions& options);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_STARTUP_H_
