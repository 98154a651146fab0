// Serves Get and Hold from one thread, however many of them wait.
#ifndef BUFSRV_SERVER_RPC_GET_CALLS_H_
#define BUFSRV_SERVER_RPC_GET_CALLS_H_

#include <grpcpp/completion_queue.h>

#include <memory>
#include <thread>

#include "server/rpc/grpc_handlers.h"

namespace bufsrv::server {

class GetCalls {
 public:
  // The server has started.
  GetCalls(AsyncGets& service, std::unique_ptr<grpc::ServerCompletionQueue> queue, Store& store);
  // The server has been shut down.
  ~GetCalls();

 private:
  class Call;

  void Run();

  AsyncGets& service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  Store& store_;
  int calls_ = 0;  // used by thread_ alone
  std::thread thread_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_GET_CALLS_H_
