// The daemon's end of every session socket.
#ifndef BUFSRV_SERVER_RPC_SESSION_HANDLERS_H_
#define BUFSRV_SERVER_RPC_SESSION_HANDLERS_H_

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "common/util/mutex.h"
#include "common/wire/session_socket.h"
#include "server/rpc/relay.h"
#include "server/rpc/session_threads.h"
#include "server/store/store.h"

namespace bufsrv::server {

// Owns the sessions' sockets, and answers all of them, one message at a time. Nothing here waits
// for a client, the keeper or the GPU: what a client does not read stays in its outbox.
// Thread-safe.
class SessionHandlers {
 public:
  // Each session's welcome starts as a copy of `welcome`, which tells of the daemon's options.
  explicit SessionHandlers(Store& store, v1::SessionMessage::Welcome welcome = {});
  // Closes every session's socket.
  ~SessionHandlers();

  absl::Status Start();
  // Opens a session on a new socket, or tells its peer why not. It is a Listener::Greet.
  void Greet(Fd fd, const absl::Status& allowed);
  // Passes relayed calls to the gRPC server that `channel` leads to, or to its `handlers`. Call it
  // before the first Greet(), and with null once that server has been shut down.
  void RelayTo(std::shared_ptr<grpc::Channel> channel, GrpcHandlers& handlers);

  // Handles every message that has been sent so far.
  void CatchUp();

 private:
  // Handles the session's messages that have come. False if it has ended.
  bool HandleWaiting(uint64_t session, SessionSocket& socket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Handle(uint64_t session, const v1::SessionMessage& message, Fd descriptor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OpenReader(uint64_t session, const v1::SessionMessage::OpenReader& request);
  std::shared_ptr<SessionSocket> SocketOf(uint64_t session);
  // Takes no lock that is held while the store runs, so the store may call it.
  void Send(uint64_t session, const v1::SessionMessage& message, Fd descriptor = Fd());
  // epoll_ctl(), for reading and perhaps for writing too.
  bool Watch(int operation, int fd, uint64_t key, bool writing) const;

  Store& store_;
  const uint64_t daemon_id_;
  const v1::SessionMessage::Welcome welcome_;
  Fd epoll_;
  Mutex mutex_;  // held while messages are handled, so that each session's stay in order
  std::unique_ptr<Relay> relay_ ABSL_GUARDED_BY(mutex_);
  Mutex sockets_mutex_ ABSL_ACQUIRED_AFTER(mutex_);
  absl::flat_hash_map<uint64_t, std::shared_ptr<SessionSocket>> sockets_
      ABSL_GUARDED_BY(sockets_mutex_);
  SessionThreads threads_;  // last, since they use the rest
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_SESSION_HANDLERS_H_
