#include "server/cli/put_command.h"

#include <filesystem>

#include "bufsrv/client.h"
#include "common/util/status.h"

namespace bufsrv::server {

absl::Status PutFile(const Address& address, const FileOptions& options) {
  LoadOptions how = {
      .durable = options.durable, .readonly = options.readonly, .evictable = options.evictable};
  if (!options.dtype.empty()) {
    ASSIGN_OR_RETURN(how.dtype, ParseDType(options.dtype));
  }
  if (!options.device.empty()) {
    ASSIGN_OR_RETURN(how.device, Device::Parse(options.device));
  }
  std::error_code ignored;
  const std::string program = std::filesystem::read_symlink("/proc/self/exe", ignored);
  ASSIGN_OR_RETURN(const Client client, Client::Connect({address.folder(), program}));
  return client.Load(options.path, options.name, how).status();
}

}  // namespace bufsrv::server
