#ifndef BUFSRV_SERVER_PROCESS_OPTIONS_H_
#define BUFSRV_SERVER_PROCESS_OPTIONS_H_

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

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

// Checks the flags that name GPUs, and sets `options.store.gpus`. Call it in the serving process,
// since the keeper must not start the driver; and before any thread starts.
absl::Status ChooseGpus(DaemonOptions& options);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_OPTIONS_H_
