// The client's end of the session socket. See session.proto for the messages.
#ifndef BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_
#define BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "client/cpp/runtime/wait.h"
#include "client/cpp/session/pulse.h"
#include "client/cpp/session/replies.h"
#include "common/util/fork.h"
#include "common/util/mutex.h"
#include "common/wire/session_socket.h"

namespace bufsrv::internal {

absl::Status DaemonGone();
// The failure for a call whose deadline has passed without the daemon's answer.
absl::Status NoAnswer();
// The failure for a reply that should have come with a descriptor.
absl::Status NoDescriptor();

// Sends and reads a session's messages, and knows whether the daemon is there. Its destruction ends
// the session. Thread-safe.
class Connection {
 public:
  // Connects, and waits for the daemon's welcome. A daemon of another protocol gives Mismatch().
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const Address& address,
                                                          const Interruption& interruption);

  explicit Connection(Fd socket);
  ~Connection();

  uint64_t session_id() const { return welcome_.session_id(); }
  uint64_t daemon_id() const { return welcome_.daemon_id(); }
  bool uses_vmm() const { return welcome_.uses_vmm(); }
  // Whether no other user, root aside, could have written a buffer: the daemon serves no group,
  // and runs as this process's effective uid.
  bool is_private() const { return !welcome_.serves_group() && daemon_uid_ == geteuid(); }

  // Whether it is a parent process's. If so, call nothing but the methods above.
  bool is_inherited() const { return birth_.is_inherited(); }
  // False once a read has found that the daemon is gone.
  bool alive() const { return alive_; }
  // Asks the socket, at the cost of a system call.
  bool IsAliveNow() const;

  // Every wait for the daemon is this one. It is WaitUntil(), with a rule for `interruption`'s
  // deadline.
  //
  // The daemon keeps timeouts itself, and a poll needs its answer too, so the wait goes on past the
  // deadline, for `interruption`'s grace. But it ends as soon as the daemon is found to be silent.
  // Both ends are DeadlineExceeded.
  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> look,
                     absl::FunctionRef<void(const WaitState&)> pause,
                     const Interruption& interruption);
  // NoAnswer() if the deadline has passed, and an earlier wait has found the daemon silent. So
  // polls do not pile requests up.
  absl::Status CheckWorthAsking(const Interruption& interruption);

  // Never blocks: what the socket does not take now, the session's thread sends later.
  void Send(const v1::SessionMessage& message, Fd descriptor = Fd());
  // Tells the daemon to end what the request made. Never blocks.
  void Release(uint64_t request);
  // Ends the session now, unless a message is still to be sent.
  void ShutDownIfFlushed();

  uint64_t NewRequestId() { return ++last_request_; }
  Replies& replies() { return replies_; }
  // Handles the next message, or the end of the session. Returns false if neither has come. Never
  // waits. Any thread may call it.
  bool ReadMessage();
  void ReadMessages() {
    while (alive_ && ReadMessage()) {
    }
  }
  // Whether messages wake the session's thread. A caller that reads them itself for a moment turns
  // that off meanwhile, since a wake-up costs as much as a small call. Callers may overlap.
  bool SetWakesOnMessage(bool wakes, int operation = EPOLL_CTL_MOD) const;

  // The rest is for the session's thread.

  // The allocations that the daemon has asked us to unmap since the last call, and whether
  // urgently.
  absl::flat_hash_map<uint64_t, bool> TakeUnmapRequests();
  // Sends what the socket takes now. Returns whether that was all.
  bool TryFlush() { return socket_.Flush(); }
  // Sleeps until there may be something to do, or for `limit`. Returns whether another call, or an
  // unmap request, ended the sleep.
  bool Sleep(bool until_writable, absl::Duration limit) const;
  void Wake() const;

 private:
  absl::Status AwaitWelcome(const Address& address, const Interruption& interruption);
  bool IsSilent();

  const Birth birth_;
  SessionSocket socket_;
  const uid_t daemon_uid_;
  const Fd wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  const Fd epoll_{epoll_create1(EPOLL_CLOEXEC)};  // has the socket
  v1::SessionMessage::Welcome welcome_;
  std::atomic<bool> alive_ = true;
  std::atomic<bool> is_shut_down_ = false;
  std::atomic<uint64_t> last_request_ = 0;
  Pulse pulse_;
  Replies replies_;

  Mutex mutex_;
  absl::flat_hash_map<uint64_t, bool> unmap_requests_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_
