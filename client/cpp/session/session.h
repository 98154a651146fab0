// One client's session with one run of a daemon.
#ifndef BUFSRV_CLIENT_CPP_SESSION_SESSION_H_
#define BUFSRV_CLIENT_CPP_SESSION_SESSION_H_

#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/session/call.h"
#include "client/cpp/session/session_thread.h"
#include "common/wire/messages.h"

namespace bufsrv::internal {

// Makes calls over the session socket, and releases what they hold. Each call follows every release
// that is due, so that the daemon has seen those first. Clients, buffers and endpoints share the
// session, which ends after the last of them. Thread-safe.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static absl::StatusOr<std::shared_ptr<Session>> Open(const Address& address,
                                                       const Interruption& interruption);
  // For opening references: a session that this process has with the daemon that has that id, else
  // one with the daemon at the address. A new one is kept for the next time, and is passive: it
  // does not put off the daemon's idle exit.
  static absl::StatusOr<std::shared_ptr<Session>> Shared(const Address& address,
                                                         uint64_t daemon_id = 0,
                                                         const Interruption& interruption = {});

  // `socket_file` is the session socket's file, as it was before `connection` was opened.
  Session(Address address, std::optional<FileId> socket_file,
          std::shared_ptr<Connection> connection);
  ~Session();

  const Address& address() const { return address_; }
  Connection& connection() const { return *connection_; }
  const std::shared_ptr<Connection>& shared_connection() const { return connection_; }
  MappingCache& mappings() const { return thread_->mappings(); }

  // Gives `holder` a new request id, and returns that.
  uint64_t NewRequest(v1::Holder& holder);

  // Makes a call, and waits for its reply. `operands` is for a call in which the daemon's kernels
  // use memory. Nothing stops those, so after an interruption it is kept until they have ended.
  absl::StatusOr<Reply> Call(const char* method, const google::protobuf::MessageLite& request,
                             const Interruption& interruption,
                             std::shared_ptr<void> operands = nullptr);
  // The same, and parses the method's one response.
  template <typename Response>
  absl::StatusOr<Response> Ask(const char* method, const google::protobuf::MessageLite& request,
                               const Interruption& interruption = {}) {
    return ParseOne<Response>(Call(method, request, interruption));
  }

  // Releases a hold once the work that `stream` names has ended, and keeps its memory mapped until
  // then. Never blocks. During a graph capture, the release is left to this session's next request,
  // or once the session is gone, to the process's next call.
  void ReleaseAfterWork(uint64_t request, std::shared_ptr<Region> region, Device device,
                        Stream stream);
  // Sends the releases whose work has ended. Returns whether any still wait for the GPU.
  bool SendDueReleases();
  // Waits for those, but only for some seconds, since their work may depend on the caller.
  absl::Status AwaitDelayedReleases(const Interruption& interruption);
  // Marks the work of the releases that a capture has put off.
  void RetryDeferred() { deferred_->Retry(); }

 private:
  // Whether the address still leads to this session's daemon.
  bool IsAtItsAddress() const {
    return socket_file_ && IdOfFile(address_.session_socket()) == socket_file_;
  }

  const Address address_;
  const std::optional<FileId> socket_file_;
  const std::shared_ptr<Connection> connection_;
  std::shared_ptr<SessionThread> thread_;
  std::unique_ptr<DeferredCompletions> deferred_ = std::make_unique<DeferredCompletions>();
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_SESSION_H_
