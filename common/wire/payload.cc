#include "common/wire/payload.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/util/status.h"
#include "common/wire/session_socket.h"

namespace bufsrv {

absl::StatusOr<Fd> SpillPayload(v1::SessionMessage::Call& call) {
  constexpr size_t kOtherFieldsBytes = 16;
  if (call.ByteSizeLong() + kOtherFieldsBytes <= kMaxPacketBytes) return Fd();
  const std::string bytes = call.SerializeAsString();
  Fd memfd(memfd_create("bufsrv-payload", MFD_CLOEXEC));
  if (!memfd.valid() || write(memfd.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) {
    return SystemError(errno, "writing a long message");
  }
  call.clear_messages();
  call.set_is_in_memfd(true);
  return memfd;
}

absl::Status RestorePayload(v1::SessionMessage::Call& call, const Fd& memfd, size_t most_bytes) {
  if (!call.is_in_memfd()) return absl::OkStatus();
  if (!memfd.valid()) {
    return absl::ResourceExhaustedError("a long message has found no free file descriptor");
  }
  struct stat facts = {};
  if (fcntl(memfd.get(), F_GET_SEALS) < 0 || fstat(memfd.get(), &facts) != 0) {
    return Invalid("a long message must come in a memfd");
  }
  if (static_cast<size_t>(facts.st_size) > most_bytes) {
    return Invalid("the message has ", facts.st_size, " bytes and the limit is ", most_bytes);
  }
  std::string bytes(facts.st_size, '\0');
  if (pread(memfd.get(), bytes.data(), bytes.size(), 0) != facts.st_size ||
      !call.ParseFromString(bytes)) {
    return Invalid("a long message is malformed");
  }
  return absl::OkStatus();
}

}  // namespace bufsrv
