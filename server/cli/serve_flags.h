#ifndef BUFSRV_SERVER_CLI_SERVE_FLAGS_H_
#define BUFSRV_SERVER_CLI_SERVE_FLAGS_H_

#include <CLI/CLI.hpp>

#include "server/process/startup.h"

namespace bufsrv::server {

// Adds a flag that parses a duration into `value`: "30" (seconds), "500ms" or "10m".
void AddDuration(CLI::App& command, const std::string& flag, absl::Duration& value,
                 const std::string& help);

void AddServeFlags(CLI::App& serve, DaemonOptions& options);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_SERVE_FLAGS_H_
