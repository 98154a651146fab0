#include "server/process/runtime_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "absl/time/clock.h"
#include "common/util/clock.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "common/wire/session_socket.h"

namespace bufsrv::server {
namespace {

absl::Status OpenToGroup(const Address& address, gid_t group) {
  const std::pair<std::string, mode_t> modes[] = {{address.session_socket(), 0660},
                                                  {address.grpc_socket(), 0660},
                                                  {address.lock_file(), 0640},
                                                  {address.folder(), 0750}};
  for (const auto& [path, mode] : modes) {
    if (chown(path.c_str(), -1, group) != 0 || chmod(path.c_str(), mode) != 0) {
      return SystemError(errno, absl::StrCat("opening the folder to gid ", group,
                                             ", which the daemon's user must be in"));
    }
  }
  return absl::OkStatus();
}

// Takes a shared flock. Returns false if another's exclusive one outlasts `timeout`.
bool LockShared(const Fd& file, absl::Duration timeout) {
  const absl::Time deadline = MonotonicNow() + timeout;
  while (flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (MonotonicNow() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

std::string HomeLink(const Address& orphan) { return orphan.folder() + "/home"; }

bool IsTemporary(const std::filesystem::path& folder) {
  return std::ranges::any_of(std::array{"tmp", "job", "orphan"}, [&](const char* kind) {
    return folder.filename().native().starts_with(TemporaryPrefix(kind));
  });
}

void RemoveFolder(const Address& address) {
  // The lock's file goes last, since a new daemon may start as soon as that file has gone.
  for (const std::string& path :
       {address.grpc_socket(), address.session_socket(), address.pid_file(),
        address.pid_file() + ".new", address.log_file(), HomeLink(address), address.lock_file()}) {
    unlink(path.c_str());
  }
  rmdir(address.folder().c_str());
}

// Removes the temporary folders in `parent` that no daemon has locked. Those that have changed in
// the last hour stay, since a daemon may be starting there, or the user may want the log.
void RemoveAbandonedFolders(const std::filesystem::path& parent) {
  const auto too_new = std::filesystem::file_time_type::clock::now() - std::chrono::hours(1);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(parent, ignored)) {
    if (!IsTemporary(entry) || entry.last_write_time(ignored) > too_new) continue;
    const absl::StatusOr<Address> address = Address::Resolve(entry.path());
    if (!address.ok() || !CheckFolder(*address).ok()) continue;
    const Fd lock(open(address->lock_file().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
    if (lock.valid() ? flock(lock.get(), LOCK_EX | LOCK_NB) == 0 : errno == ENOENT) {
      RemoveFolder(*address);
    }
  }
}

}  // namespace

absl::StatusOr<Address> MakeTemporaryFolder(absl::string_view kind, const std::string& parent) {
  std::string folder = parent + "/" + TemporaryPrefix(kind) + "XXXXXX";
  RETURN_IF_ERROR(Address::Resolve(folder).status());
  if (mkdtemp(folder.data()) == nullptr) {
    return SystemError(errno, "making a folder in " + Quote(parent));
  }
  return Address::Resolve(folder);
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

absl::Status LinkToHome(const Address& orphan, const Address& home) {
  if (symlink(home.folder().c_str(), HomeLink(orphan).c_str()) == 0) return absl::OkStatus();
  return SystemError(errno, "making a link in /tmp");
}

absl::Status CheckFolder(const Address& address) {
  const std::string quoted = QuotePath(address.folder());
  struct stat facts = {};
  if (lstat(address.folder().c_str(), &facts) != 0) return SystemError(errno, quoted);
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
  return absl::OkStatus();
}

absl::StatusOr<RuntimeFolder> RuntimeFolder::Lock(const Address& address) {
  const std::string& folder = address.folder();
  const std::string quoted = QuotePath(folder);
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(folder).parent_path(), ignored);
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    return SystemError(errno, "making the folder " + quoted);
  }
  RETURN_IF_ERROR(CheckFolder(address));
  Fd lock(open(address.lock_file().c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW,
               S_IRUSR | S_IWUSR));
  if (!lock.valid() || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return SystemError(errno, "locking " + quoted);
    return Unavailable("a daemon is already running at ", quoted, "; `bufsrv stop` ends it");
  }
  RuntimeFolder locked(address, std::move(lock));
  if (!locked.HasLockFile()) return Unavailable(quoted, " has just been removed; try again");
  locked.folder_lock_ = Fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // systemd-tmpfiles has an exclusive lock while it looks through the folder.
  LockShared(locked.folder_lock_, absl::Seconds(1));
  for (const std::string& path : locked.SocketPaths()) {
    if (std::filesystem::is_socket(path, ignored)) unlink(path.c_str());
  }
  if (IsTemporary(folder)) RemoveAbandonedFolders(std::filesystem::path(folder).parent_path());
  return locked;
}

std::array<std::string, 2> RuntimeFolder::SocketPaths() const {
  return {address_.grpc_socket(), address_.session_socket()};
}

bool RuntimeFolder::HasLockFile() const {
  struct stat facts = {};
  return fstat(lock_.get(), &facts) == 0 &&
         IdOfFile(address_.lock_file()) == FileId(facts.st_dev, facts.st_ino);
}

absl::Status RuntimeFolder::Listen(std::optional<gid_t> group) {
  changes_ = Fd(inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
  inotify_add_watch(changes_.get(), address_.folder().c_str(),
                    IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF);
  const auto paths = SocketPaths();
  for (size_t index = 0; index < paths.size(); ++index) {
    ASSIGN_OR_RETURN(listeners_[index],
                     ListenAt(paths[index], index == 0 ? SOCK_STREAM : SOCK_SEQPACKET));
    socket_ids_[index] = IdOfFile(paths[index]);
  }
  return group ? OpenToGroup(address_, *group) : absl::OkStatus();
}

Fd RuntimeFolder::OpenLockFile() const {
  return Fd(open(address_.lock_file().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
}

bool RuntimeFolder::IsLost() const {
  for (std::array<char, 4096> events; read(changes_.get(), events.data(), events.size()) > 0;) {
  }
  const auto paths = SocketPaths();
  for (size_t index = 0; index < paths.size(); ++index) {
    const std::optional<FileId> found = IdOfFile(paths[index]);
    if (found ? found != socket_ids_[index] : errno == ENOENT || errno == ENOTDIR) return true;
  }
  return false;
}

absl::Status RuntimeFolder::WritePid(pid_t pid) const {
  if (IsLost()) return absl::OkStatus();
  const std::string path = address_.pid_file();
  const std::string draft = path + ".new";
  int error = 0;
  // On a full disk, removing the old file makes room for the second try.
  for (int tries = 0; tries < 2; ++tries) {
    if (std::ofstream(draft) << pid << '\n'
                             << std::flush &&
        std::rename(draft.c_str(), path.c_str()) == 0) {
      return absl::OkStatus();
    }
    error = errno;
    for (const std::string& each : {draft, path}) unlink(each.c_str());
  }
  return SystemError(error, "writing daemon.pid");
}

void RuntimeFolder::Vacate() const {
  if (IsLost()) return;
  for (const std::string& path : SocketPaths()) unlink(path.c_str());
  unlink(address_.pid_file().c_str());
}

void RuntimeFolder::RemoveIfTemporary() const {
  if (IsTemporary(address_.folder()) && HasLockFile()) RemoveFolder(address_);
}

bool AwaitUnlocked(const Address& address, absl::Duration timeout) {
  const Fd lock(open(address.lock_file().c_str(), O_RDONLY | O_CLOEXEC));
  return !lock.valid() || LockShared(lock, timeout);
}

}  // namespace bufsrv::server
