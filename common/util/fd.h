#ifndef BUFSRV_COMMON_UTIL_FD_H_
#define BUFSRV_COMMON_UTIL_FD_H_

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

  bool valid() const { return fd_ >= 0; }
  int get() const { return fd_; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_FD_H_
