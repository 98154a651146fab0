#include "common/session_socket.h"

#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "common/status.h"
#include "common/text.h"

namespace bufsrv {
namespace {

// A message header with room for one descriptor.
struct Envelope {
  Envelope(char* bytes, size_t size) : payload{bytes, size} {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec payload;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {};
};

absl::StatusOr<Fd> Open(const Address& address, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = {}};
  address.session_socket().copy(name.sun_path, sizeof name.sun_path - 1);
  Fd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() || attach(fd.get(), reinterpret_cast<sockaddr*>(&name), sizeof name) != 0) {
    const int error = errno;
    return SystemError(error, Quote(address.session_socket()));
  }
  return fd;
}

}  // namespace

absl::StatusOr<Fd> SessionSocket::Listen(const Address& address) {
  ASSIGN_OR_RETURN(Fd fd, Open(address, bind));
  if (listen(fd.get(), SOMAXCONN) != 0) return SystemError(errno, "listen");
  return fd;
}

absl::StatusOr<Fd> SessionSocket::Connect(const Address& address) {
  absl::StatusOr<Fd> fd = Open(address, connect);
  if (absl::IsUnavailable(fd.status())) {
    return Unavailable("no daemon answers at ", Quote(address.folder()),
                       "; start one with `bufsrv serve --address FOLDER` (", fd.status().message(),
                       ")");
  }
  if (absl::IsPermissionDenied(fd.status())) {
    return absl::PermissionDeniedError(
        absl::StrCat("uid ", geteuid(), " may not use the daemon at ", Quote(address.folder()),
                     "; run as the user who started it"));
  }
  return fd;
}

ucred SessionSocket::Peer() const {
  ucred peer = {.pid = 0, .uid = static_cast<uid_t>(-1), .gid = static_cast<gid_t>(-1)};
  socklen_t size = sizeof peer;
  getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

bool SessionSocket::Send(const v1::SessionMessage& message, Fd descriptor) {
  {
    absl::MutexLock lock(&mutex_);
    outbox_.push_back({message.SerializeAsString(), std::move(descriptor)});
  }
  return Flush();
}

bool SessionSocket::Flush() {
  absl::MutexLock lock(&mutex_);
  for (; !outbox_.empty(); outbox_.pop_front()) {
    Packet& packet = outbox_.front();
    Envelope envelope(packet.bytes.data(), packet.bytes.size());
    if (const int descriptor = packet.descriptor.get(); descriptor >= 0) {
      const cmsghdr rights = {CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
      std::memcpy(envelope.control.data(), &rights, sizeof rights);
      std::memcpy(envelope.control.data() + CMSG_LEN(0), &descriptor, sizeof descriptor);
    } else {
      envelope.header.msg_controllen = 0;
    }
    if (sendmsg(fd(), &envelope.header, MSG_NOSIGNAL) >= 0) continue;
    if (errno == EAGAIN || errno == EINTR) return false;
    // Skipping a message would leave the peer waiting for it, so the session ends.
    if (errno != EPIPE && errno != ECONNRESET) shutdown(fd(), SHUT_RDWR);
  }
  return true;
}

absl::StatusOr<bool> SessionSocket::Receive(v1::SessionMessage& message, Fd& descriptor) const {
  std::array<char, kMaxPacketBytes> bytes;
  Envelope envelope(bytes.data(), bytes.size());
  ssize_t size = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC);
  // A peer that closes with messages unread causes one reset, ahead of what it had sent.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (size <= 0) return Unavailable("the peer closed the session");

  int received = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
      rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len >= CMSG_LEN(sizeof received)) {
    std::memcpy(&received, CMSG_DATA(rights), sizeof received);
  }
  descriptor = Fd(received);
  if ((envelope.header.msg_flags & MSG_TRUNC) != 0 ||
      !message.ParseFromArray(bytes.data(), static_cast<int>(size))) {
    return Unavailable("the peer sent a malformed session message");
  }
  return true;
}

}  // namespace bufsrv
