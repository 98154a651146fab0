#include "server/process/keeper_socket.h"

#include <sys/socket.h>

#include <cerrno>
#include <span>

#include "common/util/status.h"
#include "common/wire/envelope.h"

namespace bufsrv::server {
namespace {

template <typename T>
std::span<char> BytesOf(T& value) {
  return {reinterpret_cast<char*>(&value), sizeof value};
}

bool SendAll(int socket, std::span<const char> bytes, int descriptor = -1) {
  while (!bytes.empty()) {
    const ssize_t sent = SendWith(socket, bytes, descriptor);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    bytes = bytes.subspan(sent);
    descriptor = -1;
  }
  return true;
}

bool ReceiveAll(int socket, std::span<char> bytes, Fd& descriptor) {
  while (!bytes.empty()) {
    Fd came;
    const ssize_t received = ReceiveWith(socket, bytes, came);
    if (received < 0 && errno == EINTR) continue;
    if (received <= 0) return false;
    bytes = bytes.subspan(received);
    if (came.valid()) descriptor = std::move(came);
  }
  return true;
}

}  // namespace

absl::Status KeeperSocket::Tell(const keeper::Note& note, int descriptor) {
  const std::string bytes = note.SerializeAsString();
  uint64_t size = bytes.size();
  MutexLock lock(&mutex_);
  // If this fails, as when too many descriptors are in flight, nothing has been sent.
  if (!SendAll(fd(), BytesOf(size), descriptor)) return SystemError(errno, "telling the keeper");
  bool taken = false;
  if (Fd none; !SendAll(fd(), bytes) || !ReceiveAll(fd(), BytesOf(taken), none)) {
    _exit(1);  // The stream is out of step, so only a restart can make us agree with the keeper.
  }
  if (taken) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "the keeper has no file descriptor left for a durable name; delete some, or raise `ulimit "
      "-n`");
}

bool KeeperSocket::Listen(keeper::Note& note, Fd& descriptor) const {
  uint64_t size = 0;
  if (!ReceiveAll(fd(), BytesOf(size), descriptor)) return false;
  std::string bytes(size, '\0');
  return ReceiveAll(fd(), bytes, descriptor) && note.ParseFromString(bytes);
}

void KeeperSocket::Answer(bool taken) const { SendAll(fd(), BytesOf(taken)); }

}  // namespace bufsrv::server
