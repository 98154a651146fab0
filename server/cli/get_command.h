// `bufsrv get`. It uses only gRPC, so it can save the data of a daemon of any version.
#ifndef BUFSRV_SERVER_CLI_GET_COMMAND_H_
#define BUFSRV_SERVER_CLI_GET_COMMAND_H_

#include <string>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Writes one version of a name to a .npy or .safetensors file. A failure leaves the path as it was.
absl::Status GetFile(const Address& address, const std::string& name, const std::string& path);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_GET_COMMAND_H_
