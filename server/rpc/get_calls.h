// Serves Get and Hold from one thread, however many of them wait.
//
// It uses a completion queue and not gRPC's callback API, which in gRPC 1.51 starts a thread for
// every two cores, each of which wakes while the daemon is idle.
#ifndef BUFSRV_SERVER_RPC_GET_CALLS_H_
#define BUFSRV_SERVER_RPC_GET_CALLS_H_

#include <grpcpp/completion_queue.h>

#include <memory>
#include <thread>

#include "server/rpc/grpc_handlers.h"

namespace bufsrv::server {

class GetCalls {
 public:
  // Call it once the server has started.
  GetCalls(GrpcHandlers& service, std::unique_ptr<grpc::ServerCompletionQueue> queue, Store& store);
  // Call it once the server has been shut down.
  ~GetCalls();

 private:
  class Call;

  void Run();

  GrpcHandlers& service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  Store& store_;
  int calls_ = 0;  // used by thread_ alone
  std::thread thread_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_GET_CALLS_H_
