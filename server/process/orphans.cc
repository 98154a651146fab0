#include "server/process/orphans.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "common/util/status.h"
#include "server/process/runtime_folder.h"

namespace bufsrv::server {

absl::StatusOr<Address> MakeOrphanFolder(const Address& home) {
  std::string folder = "/tmp/" + TemporaryPrefix("orphan") + "XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return SystemError(errno, "making a folder in /tmp");
  ASSIGN_OR_RETURN(Address address, Address::Resolve(folder));
  if (symlink(home.folder().c_str(), HomeLink(address).c_str()) == 0) return address;
  const int error = errno;
  rmdir(folder.c_str());
  return SystemError(error, "making a link in /tmp");
}

std::vector<OrphanFolder> FindOrphanFolders() {
  std::vector<OrphanFolder> folders;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/tmp", ignored)) {
    if (!entry.path().filename().native().starts_with(TemporaryPrefix("orphan"))) continue;
    const absl::StatusOr<Address> address = Address::Resolve(entry.path());
    if (!address.ok() || !CheckFolder(*address).ok()) continue;
    folders.push_back({*address, std::filesystem::read_symlink(HomeLink(*address), ignored)});
  }
  return folders;
}

}  // namespace bufsrv::server
