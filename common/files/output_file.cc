#include "common/files/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <random>

#include "common/util/status.h"

namespace bufsrv::files {
namespace {

std::string Beside(const std::string& path, const std::string& name) {
  return std::filesystem::path(path).replace_filename(name);
}

// Returns a new path beside `path`. A signal that ends the process removes the file there.
std::string DraftFor(const std::string& path) {
  std::random_device random;
  std::string draft =
      Beside(path, absl::StrCat(".bufsrv-", absl::Hex(random()), absl::Hex(random())));
  static constinit std::array<char, PATH_MAX> to_remove = {};
  to_remove[draft.copy(to_remove.data(), to_remove.size() - 1)] = '\0';
  const auto remove_and_end = [](int number) {
    unlink(to_remove.data());
    std::signal(number, SIG_DFL);
    std::raise(number);
  };
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(number, remove_and_end) == SIG_IGN) std::signal(number, SIG_IGN);
  }
  return draft;
}

std::string PathOf(const Fd& fd) { return absl::StrCat("/proc/self/fd/", fd.get()); }

}  // namespace

OutputFile::~OutputFile() {
  if (!draft_.empty()) unlink(draft_.c_str());
}

absl::Status OutputFile::Open() {
  struct stat old = {};
  const bool replaces = stat(path_.c_str(), &old) == 0;
  if (!replaces && errno == ELOOP) return Invalid("its symbolic links go round in a circle");
  for (std::error_code error; std::filesystem::is_symlink(path_, error);) {
    path_ = Beside(path_, "") / std::filesystem::read_symlink(path_, error);
    if (error) return SystemError(error.value(), "following the symbolic link");
  }
  if (replaces && !S_ISREG(old.st_mode)) return Invalid("it exists, and is not a regular file");
  const mode_t mode = replaces ? old.st_mode & ACCESSPERMS : DEFFILEMODE;
  fd_ = Fd(open(Beside(path_, ".").c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (fd_.valid() && access(PathOf(fd_).c_str(), F_OK) == 0) return absl::OkStatus();
  const std::string draft = DraftFor(path_);
  fd_ = Fd(open(draft.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
  if (!fd_.valid()) return SystemError(errno, "creating it");
  draft_ = draft;
  return absl::OkStatus();
}

absl::Status OutputFile::Write(int64_t position, absl::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fd_.get(), bytes.data(), bytes.size(), position);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError(errno, "writing it");
    bytes.remove_prefix(count);
    position += count;
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Commit() {
  if (fsync(fd_.get()) != 0) return SystemError(errno, "writing it");
  if (draft_.empty()) {
    const std::string draft = DraftFor(path_);
    if (linkat(AT_FDCWD, PathOf(fd_).c_str(), AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      return SystemError(errno, "naming it");
    }
    draft_ = draft;
  }
  if (std::rename(draft_.c_str(), path_.c_str()) != 0) return SystemError(errno, "naming it");
  draft_.clear();
  return absl::OkStatus();
}

}  // namespace bufsrv::files
