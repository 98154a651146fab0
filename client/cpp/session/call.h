#ifndef BUFSRV_CLIENT_CPP_SESSION_CALL_H_
#define BUFSRV_CLIENT_CPP_SESSION_CALL_H_

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>

#include <memory>

#include "client/cpp/session/connection.h"

namespace bufsrv::internal {

// Drops `kept` once `wait` has returned. Never blocks, unless no thread can start.
void KeepUntil(std::function<void()> wait, std::shared_ptr<void> kept);

// One gRPC call that can be interrupted, which gRPC's blocking calls cannot. The caller starts one
// operation at a time on `queue`, and awaits it.
class Call {
 public:
  Call(Connection& connection, const Interruption& interruption)
      : connection_(connection), interruption_(interruption) {}
  ~Call();

  // Waits for the operation, and returns its `ok`. An interruption, or the daemon's death, cancels
  // the call.
  bool Await();
  // The same, but an interruption leaves the operation running, and is returned. Then the caller
  // must give the call to Outlast().
  absl::Status AwaitWithoutCancelling();
  // Keeps `kept`, which owns the call, until the daemon has answered or gone. Never blocks, unless
  // no thread can start.
  void Outlast(std::shared_ptr<void> kept);

  // The call's outcome, once `status` has been filled in.
  absl::Status Outcome() const;

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  grpc::Status status;

 private:
  // Gives the operation's `ok`.
  absl::StatusOr<bool> Wait();

  Connection& connection_;
  const Interruption interruption_;
  absl::Status ended_by_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_CALL_H_
