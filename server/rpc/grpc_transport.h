#ifndef BUFSRV_SERVER_RPC_GRPC_TRANSPORT_H_
#define BUFSRV_SERVER_RPC_GRPC_TRANSPORT_H_

#include <grpcpp/server.h>

#include <functional>
#include <memory>

#include "common/util/fd.h"
#include "server/rpc/call.h"

namespace bufsrv::server {

// Serves BufferService, grpc.health.v1 and reflection on the connections that it is given. A parked
// call takes no thread. Thread-safe.
class GrpcTransport {
 public:
  // Starts a call of BufferService. It must not wait.
  using StartCall = std::function<void(const std::string& method, const CallPtr& call)>;

  explicit GrpcTransport(const StartCall& start);
  // Cancels the calls in progress, and waits until they have been finished.
  ~GrpcTransport();

  absl::Status Start();
  // Serves a new connection, if it is `allowed`. It is a Listener::Greet.
  void Greet(Fd socket, const absl::Status& allowed);

 private:
  const std::unique_ptr<grpc::Service> buffers_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_GRPC_TRANSPORT_H_
