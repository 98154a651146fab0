#include "common/wire/payload.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/util/status.h"

namespace bufsrv {

absl::StatusOr<Fd> WritePayload(const std::string& bytes) {
  Fd memfd(memfd_create("bufsrv-payload", MFD_CLOEXEC));
  if (!memfd.valid() || write(memfd.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) {
    return SystemError(errno, "writing a long message");
  }
  return memfd;
}

absl::StatusOr<std::string> ReadPayload(const Fd& memfd, size_t most) {
  if (!memfd.valid()) {
    return absl::ResourceExhaustedError("a long message has found no free file descriptor");
  }
  struct stat facts = {};
  if (fcntl(memfd.get(), F_GET_SEALS) < 0 || fstat(memfd.get(), &facts) != 0) {
    return Invalid("a long message must come in a memfd");
  }
  if (static_cast<size_t>(facts.st_size) > most) {
    return Invalid("the message has ", facts.st_size, " bytes and the limit is ", most);
  }
  std::string bytes(facts.st_size, '\0');
  if (pread(memfd.get(), bytes.data(), bytes.size(), 0) != facts.st_size) {
    return Invalid("a long message has been cut short");
  }
  return bytes;
}

}  // namespace bufsrv
