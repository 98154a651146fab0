#ifndef BUFSRV_SERVER_RPC_SESSION_PEER_H_
#define BUFSRV_SERVER_RPC_SESSION_PEER_H_

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "common/util/mutex.h"
#include "common/wire/session_socket.h"
#include "server/rpc/call.h"

namespace bufsrv::server {

// One session's socket, and its calls in progress. No method waits: what the client does not read
// stays in the socket's outbox. Thread-safe.
class SessionPeer : public std::enable_shared_from_this<SessionPeer> {
 public:
  SessionPeer(uint64_t session, Fd socket, std::shared_ptr<const Fd> epoll)
      : session_(session), socket_(std::move(socket)), epoll_(std::move(epoll)) {}

  uint64_t session() const { return session_; }
  const SessionSocket& socket() const { return socket_; }

  // Adds the socket to the epoll set, with the session's id as its key. False if that fails.
  bool Register() const;
  // Takes the socket out of that set, shuts it down, and cancels every call.
  void Close();

  void Send(const v1::SessionMessage& message, Fd descriptor = Fd());
  // Sends more of the outbox. Call it when epoll finds the socket writable.
  void Flush();

  // Returns a call whose reply goes to this socket. It reads `requests`, which the caller may fill
  // in until the call starts.
  CallPtr NewCall(const std::shared_ptr<v1::SessionMessage::Call>& requests);
  // Does nothing if the call has ended.
  void Cancel(uint64_t request);

 private:
  class Stream;

  bool ControlEpoll(int operation, bool until_writable) const;

  const uint64_t session_;
  SessionSocket socket_;
  const std::shared_ptr<const Fd> epoll_;
  Mutex mutex_;
  absl::flat_hash_map<uint64_t, Cancellation> calls_ ABSL_GUARDED_BY(mutex_);  // by request id
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_SESSION_PEER_H_
