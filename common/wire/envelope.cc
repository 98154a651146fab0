#include "common/wire/envelope.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace bufsrv {
namespace {

// A message header with room for one descriptor.
struct Envelope {
  explicit Envelope(std::span<const char> bytes)
      : payload{const_cast<char*>(bytes.data()), bytes.size()} {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec payload;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {};
};

}  // namespace

ssize_t SendWith(int socket, std::span<const char> bytes, int descriptor) {
  Envelope envelope(bytes);
  const cmsghdr rights = {CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(envelope.control.data(), &rights, sizeof rights);
  std::memcpy(envelope.control.data() + CMSG_LEN(0), &descriptor, sizeof descriptor);
  if (descriptor < 0) envelope.header.msg_controllen = 0;
  return sendmsg(socket, &envelope.header, MSG_NOSIGNAL);
}

ssize_t ReceiveWith(int socket, std::span<char> bytes, Fd& descriptor) {
  Envelope envelope(bytes);
  const ssize_t size = recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC);
  if (size <= 0) return size;
  int received = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
      rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len >= CMSG_LEN(sizeof received)) {
    std::memcpy(&received, CMSG_DATA(rights), sizeof received);
  }
  descriptor = Fd(received);
  if ((envelope.header.msg_flags & MSG_TRUNC) == 0) return size;
  errno = EMSGSIZE;
  return -1;
}

}  // namespace bufsrv
