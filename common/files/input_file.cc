#include "common/files/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/util/status.h"

namespace bufsrv::files {
namespace {

absl::Status Changed() { return Invalid("the file changed while it was read; try again"); }

// As SystemError(), but InvalidArgument in place of Unavailable, which would blame the daemon.
absl::Status FileError(int error, const char* what) {
  const absl::Status status = SystemError(error, what);
  return absl::IsUnavailable(status) ? Invalid(status.message()) : status;
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  InputFile file;
  file.path_ = path;
  // Without O_NONBLOCK, opening a named pipe would wait for its writer.
  file.fd_ = Fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  struct stat facts = {};
  if (!file.fd_.valid() || fstat(file.fd_.get(), &facts) != 0) {
    const int error = errno;
    const bool dangles = error == ENOENT && lstat(path.c_str(), &facts) == 0;
    return FileError(error, dangles ? "following the symbolic link" : "opening it");
  }
  if (!S_ISREG(facts.st_mode)) return Invalid("it is not a regular file");
  // File times have a coarse clock: a write in the same tick would not change the stamp.
  constexpr absl::Duration kTick = absl::Milliseconds(15);
  if (const absl::Duration age = absl::FromChrono(std::chrono::system_clock::now()) -
                                 absl::TimeFromTimespec(facts.st_ctim);
      absl::AbsDuration(age) < kTick) {
    absl::SleepFor(kTick - age);
    fstat(file.fd_.get(), &facts);
  }
  file.size_ = facts.st_size;
  file.modified_ = facts.st_mtim;
  // The stamp includes ctime, which unlike mtime cannot be set back.
  file.stamp_ = absl::StrCat(facts.st_dev, ":", facts.st_ino, ":", facts.st_size, ":",
                             facts.st_mtim.tv_sec, ".", facts.st_mtim.tv_nsec, ":",
                             facts.st_ctim.tv_sec, ".", facts.st_ctim.tv_nsec);
  return file;
}

absl::Status InputFile::Read(int64_t position, int64_t bytes, void* into) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(fd_.get(), static_cast<char*>(into) + done, bytes - done, position + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count == 0 ? Changed() : FileError(errno, "reading it");
    done += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::Read(int64_t position, int64_t bytes) const {
  std::string text(bytes, '\0');
  RETURN_IF_ERROR(Read(position, bytes, text.data()));
  return text;
}

absl::Status InputFile::CheckUnchanged() const {
  struct stat facts = {};
  if (fstat(fd_.get(), &facts) != 0) return FileError(errno, "reading it");
  const bool same = facts.st_size == size_ && facts.st_mtim.tv_sec == modified_.tv_sec &&
                    facts.st_mtim.tv_nsec == modified_.tv_nsec;
  return same ? absl::OkStatus() : Changed();
}

}  // namespace bufsrv::files
