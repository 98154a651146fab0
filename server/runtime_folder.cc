#include "server/runtime_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"

namespace bufsrv::server {

absl::StatusOr<Fd> ClaimFolder(const Address& address) {
  const std::string& folder = address.folder();
  const std::string quoted = Quote(folder);
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(folder).parent_path(), ignored);
  struct stat facts = {};
  if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      lstat(folder.c_str(), &facts) != 0) {
    return SystemError(errno, "making the folder " + quoted);
  }
  if (!S_ISDIR(facts.st_mode)) {
    return Invalid(quoted, S_ISLNK(facts.st_mode) ? " is a symbolic link" : " is a file",
                   "; the address must be a folder");
  }
  // Whoever can write there can put sockets of their own in place of ours.
  if (facts.st_uid != geteuid() || (facts.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return absl::PermissionDeniedError(absl::StrCat(
        quoted,
        " is another user's, or others can write to it; use a folder of your own, with mode 700"));
  }

  Fd lock(open(address.lock_file().c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW,
               S_IRUSR | S_IWUSR));
  if (!lock.valid() || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return SystemError(errno, "locking " + quoted);
    return Unavailable("a daemon is already running at ", quoted, "; `bufsrv stop` ends it");
  }
  RemoveSockets(address);
  return lock;
}

void RemoveSockets(const Address& address) {
  for (const std::string& path : {address.session_socket(), address.grpc_socket()}) {
    std::error_code ignored;
    if (std::filesystem::is_socket(path, ignored)) unlink(path.c_str());
  }
}

bool AwaitUnclaimed(const Address& address, absl::Duration timeout) {
  const Fd lock(open(address.lock_file().c_str(), O_RDONLY | O_CLOEXEC));
  const absl::Time deadline = absl::Now() + timeout;
  while (lock.valid() && flock(lock.get(), LOCK_SH | LOCK_NB) != 0) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

}  // namespace bufsrv::server
