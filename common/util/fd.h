#ifndef BUFSRV_COMMON_UTIL_FD_H_
#define BUFSRV_COMMON_UTIL_FD_H_

#include <fcntl.h>
#include <unistd.h>

#include <utility>

namespace bufsrv {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  // Closes the old descriptor at once.
  Fd& operator=(Fd&& other) noexcept {
    const Fd old(std::exchange(fd_, other.Release()));
    return *this;
  }
  ~Fd() {
    if (valid()) close(fd_);
  }

  // A copy of `fd` that is closed on exec. Invalid, with errno set, if there can be none.
  static Fd CopyOf(int fd) { return Fd(fcntl(fd, F_DUPFD_CLOEXEC, 0)); }

  bool valid() const { return fd_ >= 0; }
  int get() const { return fd_; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_FD_H_
