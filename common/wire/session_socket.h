// One end of a session: the Unix socket between the library and the daemon. See session.proto.
#ifndef BUFSRV_COMMON_WIRE_SESSION_SOCKET_H_
#define BUFSRV_COMMON_WIRE_SESSION_SOCKET_H_

#include <sys/socket.h>

#include <deque>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "bufsrv/v1/session.pb.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"
#include "common/wire/address.h"

namespace bufsrv {

// The number of all that only the library and the daemon share: the session's messages
// (session.proto), the calls that need a session, and the shared pages (common/ring/). A
// library uses no daemon that has another number. Raise it with every change to any of those.
inline constexpr uint32_t kProtocol = 7;
inline constexpr size_t kMaxPacketBytes = 32 << 10;

// Returns a non-blocking Unix socket that listens at `path`. `type` is SOCK_SEQPACKET or
// SOCK_STREAM.
absl::StatusOr<Fd> ListenAt(const std::string& path, int type);
// Returns a non-blocking Unix socket that is connected to the one at `path`.
absl::StatusOr<Fd> ConnectTo(const std::string& path, int type);

// Sends and receives SessionMessages, each with at most one descriptor. Never blocks: messages that
// the socket has no room for, as when the peer is paused, wait in an outbox. Thread-safe.
class SessionSocket {
 public:
  // Connects to the daemon's session socket. Unavailable if no daemon listens there.
  // PermissionDenied if this user may not open the socket, or CheckDaemon() refuses the daemon.
  static absl::StatusOr<Fd> Connect(const Address& address);

  explicit SessionSocket(Fd fd) : fd_(std::move(fd)) {}

  int fd() const { return fd_.get(); }

  // Both return whether the outbox is empty. If it is not, call Flush() when fd() is writable.
  // Messages to a peer that has gone are dropped; Receive() reports that.
  bool Send(const v1::SessionMessage& message, Fd descriptor = Fd());
  bool Flush();

  // Reads one message, and its descriptor if it has one. Returns false if none is waiting.
  // Unavailable once the peer has closed or has sent garbage.
  absl::StatusOr<bool> Receive(v1::SessionMessage& message, Fd& descriptor) const;

 private:
  struct Packet {
    std::string bytes;
    Fd descriptor;
  };

  const Fd fd_;
  Mutex mutex_;
  std::deque<Packet> outbox_ ABSL_GUARDED_BY(mutex_);
};

struct Greeting {
  uint32_t protocol;    // the daemon's kProtocol
  pid_t peer;           // its keeper, or 0 if that is outside this pid namespace
  std::string refusal;  // why the daemon refused the session; empty if it did not
};
// Connects to a daemon of any version, reads its first message, and hangs up. Fails as
// SessionSocket::Connect() does, or with Unavailable if no message comes within `timeout`.
absl::StatusOr<Greeting> ReadGreeting(const Address& address, absl::Duration timeout);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_SESSION_SOCKET_H_
