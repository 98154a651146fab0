// `bufsrv put`. It is a client like any other.
#ifndef BUFSRV_SERVER_CLI_PUT_COMMAND_H_
#define BUFSRV_SERVER_CLI_PUT_COMMAND_H_

#include <string>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::server {

struct FileOptions {
  std::string name;
  std::string path;
  // An empty string means that the flag was not given.
  std::string dtype;
  std::string device;
  bool durable = false;
  bool readonly = false;
  bool evictable = false;
};

absl::Status PutFile(const Address& address, const FileOptions& options);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_PUT_COMMAND_H_
