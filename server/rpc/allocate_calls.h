// Serves Allocate. A call has a thread only while it tries for memory: one thread looks after all
// those that wait.
#ifndef BUFSRV_SERVER_RPC_ALLOCATE_CALLS_H_
#define BUFSRV_SERVER_RPC_ALLOCATE_CALLS_H_

#include <grpcpp/completion_queue.h>

#include <memory>
#include <thread>
#include <vector>

#include "common/util/mutex.h"
#include "server/rpc/grpc_handlers.h"

namespace bufsrv::server {

class AllocateCalls {
 public:
  // Call it once the server has started.
  AllocateCalls(GrpcHandlers& service, std::unique_ptr<grpc::ServerCompletionQueue> queue,
                Store& store);
  // Call it once the server has been shut down.
  ~AllocateCalls();

 private:
  struct Call;
  struct Event;

  // Asks gRPC for the next call.
  void Listen();
  // Handles the queue's events. A first try may be slow, as for a large buffer of zeros. So there
  // is always another such thread, and those that are left over end.
  void HandleEvents();
  void StartHandler() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Answers the call, unless it must wait for memory. Returns whether it has.
  bool Try(const std::shared_ptr<Call>& call);
  // Tries the calls that wait, the oldest first, whenever memory may have come free.
  void RetryWaiting();

  GrpcHandlers& service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  Store& store_;

  Mutex mutex_;
  CondVar changed_;
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;
  int handlers_ ABSL_GUARDED_BY(mutex_) = 0;
  int busy_handlers_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::shared_ptr<Call>> new_waiters_ ABSL_GUARDED_BY(mutex_);
  CondVar waiter_came_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread retrier_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_ALLOCATE_CALLS_H_
