// Serves the calls that come on a session socket in place of gRPC's. It makes each on the daemon's
// own gRPC server, so they meet the same handlers, and wait in the same way.
//
// gRPC would pass a call through several sleeping threads, which takes longer than a small kernel.
// So a call that runs kernels goes straight to its handler, if a session thread is free.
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
#include "server/rpc/grpc_handlers.h"
#include "server/rpc/session_threads.h"
#include "server/store/request_id.h"

namespace bufsrv::server {

// One thread looks after all the calls that go through gRPC. No method waits. Thread-safe.
class Relay {
 public:
  using Send = std::function<void(uint64_t session, const v1::SessionMessage&, Fd descriptor)>;

  // `channel` leads to the daemon's own server, which has `handlers`.
  Relay(std::shared_ptr<grpc::Channel> channel, GrpcHandlers& handlers, SessionThreads& threads,
        Send send);
  // Call it once that server has been shut down. It waits for the calls.
  ~Relay();

  // Starts the call. Its reply is sent when it has ended, or at once if it is malformed.
  void Start(uint64_t session, const v1::SessionMessage::Relay& message, const Fd& descriptor);
  // Cancels the calls with these request ids, and those between them.
  void Cancel(const RequestId& first, const RequestId& last);

 private:
  struct Call;

  absl::Status Begin(const RequestId& id, const v1::SessionMessage::Relay& message,
                     const Fd& descriptor);
  // Starts the call on a session thread. Returns false if it must go through gRPC.
  bool TryDirectly(const RequestId& id, const v1::RelayedCall& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Answer(const RequestId& id, const v1::RelayedResult& result) const;
  void Run();

  grpc::GenericStub stub_;
  GrpcHandlers& handlers_;
  SessionThreads& threads_;
  const Send send_;
  grpc::CompletionQueue queue_;
  Mutex mutex_;
  CondVar ended_;
  std::map<RequestId, std::unique_ptr<Call>> calls_ ABSL_GUARDED_BY(mutex_);
  int direct_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  std::thread thread_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_RELAY_H_
