// The daemon's end of every session socket.
#ifndef BUFSRV_SERVER_RPC_SESSION_TRANSPORT_H_
#define BUFSRV_SERVER_RPC_SESSION_TRANSPORT_H_

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "common/util/mutex.h"
#include "server/rpc/methods.h"
#include "server/rpc/session_peer.h"
#include "server/rpc/workers.h"

namespace bufsrv::server {

// Owns the sessions' sockets, and the workers. It handles the sessions' messages one at a time, and
// never waits for a client, the keeper or the GPU meanwhile. Thread-safe.
class SessionTransport {
 public:
  // Each session's welcome starts as a copy of `welcome`, which tells of the daemon's options.
  // `stop` makes the daemon exit.
  SessionTransport(Store& store, v1::SessionMessage::Welcome welcome,
                   const std::function<void()>& stop);
  // Waits for the workers, and cancels the parked calls.
  ~SessionTransport();

  absl::Status Start() { return workers_.Start(); }
  // Opens a session on a new socket, or tells its peer why not. It is a Listener::Greet.
  void Greet(Fd fd, const absl::Status& allowed);
  // Handles every message that has been sent so far.
  void HandleMessages();

  const Service& service() const { return service_; }

 private:
  using PeerPtr = std::shared_ptr<SessionPeer>;

  // Handles the messages of some sessions that have any, and returns how many sessions. With
  // `waits`, it first waits for one.
  int HandleReady(bool waits) ABSL_LOCKS_EXCLUDED(mutex_);
  // Handles the messages that have come from one session. False if it has ended.
  bool HandleMessagesOf(const PeerPtr& peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Handle(const PeerPtr& peer, v1::SessionMessage& message, Fd descriptor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartCall(const PeerPtr& peer, v1::SessionMessage::Call& message, Fd memfd);
  void EndSession(SessionPeer& peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes no lock that is held while the store runs, so the store may call it.
  PeerPtr Find(uint64_t session);

  Store& store_;
  v1::SessionMessage::Welcome welcome_;
  const std::shared_ptr<const Fd> epoll_;
  const Service service_;
  Mutex mutex_;  // held while messages are handled, so that each session's stay in order
  Mutex peers_mutex_ ABSL_ACQUIRED_AFTER(mutex_);
  absl::flat_hash_map<uint64_t, PeerPtr> peers_ ABSL_GUARDED_BY(peers_mutex_);
  Workers workers_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_SESSION_TRANSPORT_H_
