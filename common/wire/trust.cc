#include "common/wire/trust.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv {
namespace {

bool PeerIsIn(int socket, gid_t group) {
  socklen_t size = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);  // fails, and gives the size
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0) groups.clear();
  return PeerOf(socket).gid == group || std::count(groups.begin(), groups.end(), group) > 0;
}

bool IsSharedWithUs(const std::string& folder, uid_t daemon) {
  struct stat facts = {};
  if (stat(folder.c_str(), &facts) != 0 || facts.st_uid != daemon ||
      (facts.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return false;
  }
  const bool is_member = facts.st_gid == getegid() || group_member(facts.st_gid) != 0;
  if (is_member && (facts.st_mode & S_IXGRP) != 0) return true;
  // The folder may be a symbolic link that someone planted, so check the parent of its target and
  // the parent of the path as written.
  const std::string parents[] = {folder + "/..", folder.substr(0, folder.rfind('/') + 1)};
  return geteuid() == 0 && std::all_of(std::begin(parents), std::end(parents), [&](auto& parent) {
           return stat(parent.c_str(), &facts) == 0 && (facts.st_mode & S_IWOTH) == 0;
         });
}

}  // namespace

ucred PeerOf(int socket) {
  ucred peer = {.pid = 0, .uid = static_cast<uid_t>(-1), .gid = static_cast<gid_t>(-1)};
  socklen_t size = sizeof peer;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

absl::Status CheckClient(int socket, std::optional<gid_t> group) {
  const uid_t client = PeerOf(socket).uid;
  if (client == geteuid() || client == 0 || (group && PeerIsIn(socket, *group))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(absl::StrCat(
      "the daemon serves uid ", geteuid(), group ? absl::StrCat(" and gid ", *group) : "",
      ", and not uid ", client, "; see `bufsrv serve --group`"));
}

absl::Status CheckDaemon(int socket, const Address& address) {
  const uid_t daemon = PeerOf(socket).uid;
  if (daemon == geteuid() ||
      (!address.is_default() && (daemon == 0 || IsSharedWithUs(address.folder(), daemon)))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      absl::StrCat("the daemon at ", Quote(address.folder()), " runs as uid ", daemon,
                   ", and its folder is not shared with a group of uid ", geteuid(),
                   "; set BUFSRV_ADDRESS to a folder of your own, or see `bufsrv serve --group`"));
}

}  // namespace bufsrv
