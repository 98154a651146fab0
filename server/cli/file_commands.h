// `bufsrv put` and `bufsrv get`. They are clients like any other.
#ifndef BUFSRV_SERVER_CLI_FILE_COMMANDS_H_
#define BUFSRV_SERVER_CLI_FILE_COMMANDS_H_

#include <string>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::server {

struct FileOptions {
  std::string name;
  std::string path;
  // These are for `put` only. An empty string means that the flag was not given.
  std::string dtype;
  std::string device;
  bool durable = false;
  bool readonly = false;
  bool evictable = false;
};

absl::Status PutFile(const Address& address, const FileOptions& options);
absl::Status GetFile(const Address& address, const FileOptions& options);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_FILE_COMMANDS_H_
