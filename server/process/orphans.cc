#include "server/process/orphans.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "common/util/status.h"
#include "server/process/runtime_folder.h"

namespace bufsrv::server {
namespace {

std::string RefugePrefix() { return absl::StrCat("/tmp/bufsrv-", geteuid(), "-orphan-"); }

// A symbolic link to the folder that the daemon started in.
std::string HomeLink(const std::string& refuge) { return refuge + "/home"; }

}  // namespace

absl::StatusOr<Address> MakeRefuge(const Address& home) {
  std::string folder = RefugePrefix() + "XXXXXX";
  if (mkdtemp(folder.data()) == nullptr ||
      symlink(home.folder().c_str(), HomeLink(folder).c_str()) != 0) {
    return SystemError(errno, "making a folder in /tmp");
  }
  return Address::Resolve(folder);
}

void RemoveRefuge(const Address& refuge) {
  for (const std::string& path : {HomeLink(refuge.folder()), refuge.lock_file()}) {
    unlink(path.c_str());
  }
  rmdir(refuge.folder().c_str());
}

std::vector<Refuge> FindRefuges() {
  std::vector<Refuge> refuges;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/tmp", ignored)) {
    if (!entry.path().string().starts_with(RefugePrefix())) continue;
    const absl::StatusOr<Address> address = Address::Resolve(entry.path());
    if (!address.ok() || !CheckFolder(*address).ok()) continue;
    refuges.push_back({*address, std::filesystem::read_symlink(HomeLink(entry.path()), ignored)});
  }
  return refuges;
}

}  // namespace bufsrv::server
