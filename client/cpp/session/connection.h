// The client's end of the session socket. See session.proto for the messages.
#ifndef BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_
#define BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_

#include <unistd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "client/cpp/runtime/wait.h"
#include "client/cpp/session/pulse.h"
#include "common/util/fork.h"
#include "common/util/mutex.h"
#include "common/wire/session_socket.h"

namespace bufsrv::internal {

absl::Status DaemonGone();
// The failure for a call whose deadline has passed without the daemon's answer.
absl::Status NoAnswer();
// The failure for a reply that should have come with a descriptor.
absl::Status NoDescriptor();

// Sends messages, and pairs replies with the requests that wait for them. The daemon takes its
// destruction for the end of the session. Thread-safe.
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

  // Every wait for the daemon is this one. It is WaitUntil(), but for `interruption`'s deadline.
  //
  // The daemon keeps timeouts itself, and a poll needs its answer too, so the wait goes on briefly
  // past the deadline; for slow work, as long as it takes. But it ends as soon as the daemon is
  // found to be silent. Both ends are DeadlineExceeded.
  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> look,
                     absl::FunctionRef<void(const WaitState&)> pause,
                     const Interruption& interruption);
  // Fails in that way if the deadline has passed, and an earlier wait has found the daemon silent.
  // So polls do not pile requests up.
  absl::Status CheckWorthAsking(const Interruption& interruption);

  // Never blocks: what the socket does not take now, the session's thread sends later.
  void Send(const v1::SessionMessage& message, Fd descriptor = Fd());
  // Waits until the socket has taken every message. Unavailable if the daemon is gone.
  absl::Status Flush(const Interruption& interruption);

  struct Reply {
    v1::SessionMessage::Reply message;
    Fd descriptor;
  };
  // Sends a message that has this request id, and waits for its reply. Unavailable if the daemon
  // goes. With `may_not_come`, it gives DeadlineExceeded right at the deadline.
  absl::StatusOr<Reply> Exchange(uint64_t request, const v1::SessionMessage& message,
                                 const Interruption& interruption, bool may_not_come = false);

  // Asks for what maps the allocation in which the request holds a buffer. Thread-safe.
  absl::StatusOr<Fd> DescriptorFor(uint64_t request, const Interruption& interruption);

  // Exchange() in steps. Post() never blocks, and TakeReply() must follow it. `on_reply` is called
  // when the reply has come or the daemon has gone, under a lock, so it must only signal.
  void Post(uint64_t request, const v1::SessionMessage& message, Fd descriptor = Fd(),
            std::function<void()> on_reply = nullptr);
  absl::Status AwaitReply(uint64_t request, const Interruption& interruption,
                          bool may_not_come = false);
  std::optional<Reply> TakeReply(uint64_t request);
  // Calls each `on_reply` now, so that its caller finds that the client has been closed.
  void WakePosters();

  // Tells the daemon to end what the request made. Never blocks.
  void Release(uint64_t request);
  // For a release that follows GPU work. From the first call to the last, the session stays open.
  // DelayRelease() comes between them if that work is marked, and is still running.
  void OweRelease() { ++owed_releases_; }
  void DelayRelease() { ++delayed_releases_; }
  void ReleaseOwed(uint64_t request, bool was_delayed);
  bool owes_releases() const { return owed_releases_ > 0; }
  bool has_delayed_releases() const { return delayed_releases_ > 0; }

  // Tells the session's thread that no request will follow. With `at_once`, the daemon hears of the
  // end now, unless a release is still to be sent.
  void Close(bool at_once);
  bool closing() const { return closing_; }

  // The rest is for the session's thread.

  // Reads what has come, without waiting.
  void ReadMessages();
  // The allocations that the daemon has asked us to unmap since the last call, and whether
  // urgently.
  absl::flat_hash_map<uint64_t, bool> TakeUnmapRequests();
  // Sends what the socket takes now. Returns whether that was all.
  bool TryFlush() { return socket_.Flush(); }
  // Sleeps until there may be something to do, or for `limit`. Returns whether another call, or an
  // unmap request, ended the sleep.
  bool Sleep(bool until_writable, absl::Duration limit) const;

 private:
  absl::Status AwaitWelcome(const Address& address, const Interruption& interruption);
  bool IsSilent();
  void NoteDaemonGone();
  void Wake() const;

  struct Expected {
    std::optional<Reply> reply;
    std::function<void()> on_reply;
  };

  const Birth birth_;
  SessionSocket socket_;
  const uid_t daemon_uid_;
  const Fd wake_;
  v1::SessionMessage::Welcome welcome_;
  std::atomic<bool> alive_ = true;
  std::atomic<bool> closing_ = false;
  std::atomic<int64_t> owed_releases_ = 0;
  std::atomic<int64_t> delayed_releases_ = 0;
  Pulse pulse_;

  Mutex mutex_;
  CondVar reply_came_;
  // By request id, for as long as the request waits.
  absl::flat_hash_map<uint64_t, Expected> replies_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> being_mapped_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, bool> unmap_requests_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_CONNECTION_H_
