// Serves the calls that come on a session socket in place of gRPC's. It makes each on the daemon's
// own gRPC server, so they meet the same handlers, and wait in the same way.
#ifndef BUFSRV_SERVER_RPC_RELAY_H_
#define BUFSRV_SERVER_RPC_RELAY_H_

#include <grpcpp/channel.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>

#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "common/util/mutex.h"
#include "common/wire/session_socket.h"
#include "server/store/request_id.h"

namespace bufsrv::server {

// One thread looks after all the calls. No method waits. Thread-safe.
class Relay {
 public:
  using Send = std::function<void(uint64_t session, const v1::SessionMessage&, Fd descriptor)>;

  // `channel` leads to the daemon's own server.
  Relay(std::shared_ptr<grpc::Channel> channel, Send send);
  // Call it once that server has been shut down.
  ~Relay();

  // Starts the call. Its reply is sent when it has ended, or at once if it is malformed.
  void Start(uint64_t session, const v1::SessionMessage::Relay& message, const Fd& descriptor);
  // Cancels the calls with these request ids, and those between them.
  void Cancel(const RequestId& first, const RequestId& last);

 private:
  struct Call;

  absl::Status Begin(const RequestId& id, const v1::SessionMessage::Relay& message,
                     const Fd& descriptor);
  void Answer(const RequestId& id, const v1::RelayedResult& result) const;
  void Run();

  grpc::GenericStub stub_;
  const Send send_;
  grpc::CompletionQueue queue_;
  Mutex mutex_;
  CondVar ended_;
  std::map<RequestId, std::unique_ptr<Call>> calls_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_RELAY_H_
