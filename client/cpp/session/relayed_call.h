#ifndef BUFSRV_CLIENT_CPP_SESSION_RELAYED_CALL_H_
#define BUFSRV_CLIENT_CPP_SESSION_RELAYED_CALL_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/session/connection.h"

namespace bufsrv::internal {

// One of the daemon's RPCs, made over the session socket. A forked child needs that, since gRPC
// does not survive a fork; and so does a caller that cannot spare a thread for the wait. Destroying
// it before Finish() cancels the call. Not thread-safe.
class RelayedCall {
 public:
  // Never blocks. `id` is a new request id, and `on_reply` is as for Connection::Post().
  static absl::StatusOr<std::unique_ptr<RelayedCall>> Start(
      std::shared_ptr<Connection> connection, uint64_t id, const v1::RelayedCall& call,
      std::function<void()> on_reply = nullptr);

  RelayedCall(std::shared_ptr<Connection> connection, uint64_t id)
      : connection_(std::move(connection)), id_(id) {}
  RelayedCall(RelayedCall&&) = delete;
  ~RelayedCall();

  // Waits until the reply has come, or the daemon has gone. A failure leaves the call running.
  absl::Status Await(const Interruption& interruption) const {
    return connection_->AwaitReply(id_, interruption);
  }

  // Call one of these, once, after Await() has succeeded. They give the responses, or the only one.
  template <typename Response>
  absl::StatusOr<std::vector<Response>> FinishAll() {
    ASSIGN_OR_RETURN(const v1::RelayedResult result, TakeResult());
    std::vector<Response> responses;
    for (const std::string& bytes : result.messages()) {
      if (!responses.emplace_back().ParseFromString(bytes)) return Malformed();
    }
    return responses;
  }
  template <typename Response>
  absl::StatusOr<Response> Finish() {
    ASSIGN_OR_RETURN(std::vector<Response> responses, FinishAll<Response>());
    if (responses.size() != 1) return Malformed();
    return std::move(responses.front());
  }

 private:
  static absl::Status Malformed();
  absl::StatusOr<v1::RelayedResult> TakeResult();

  const std::shared_ptr<Connection> connection_;
  const uint64_t id_;
  bool is_finished_ = false;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_RELAYED_CALL_H_
