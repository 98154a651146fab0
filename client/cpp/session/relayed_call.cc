#include "client/cpp/session/relayed_call.h"

#include <climits>

#include "common/wire/payload.h"
#include "common/wire/rpc.h"

namespace bufsrv::internal {

absl::StatusOr<std::unique_ptr<RelayedCall>> RelayedCall::Start(
    std::shared_ptr<Connection> connection, uint64_t id, const v1::RelayedCall& call,
    std::function<void()> on_reply) {
  v1::SessionMessage message;
  message.mutable_relay()->set_hold_id(id);
  std::string bytes = call.SerializeAsString();
  Fd memfd;
  if (bytes.size() > kMaxInlinePayload) {
    ASSIGN_OR_RETURN(memfd, WritePayload(bytes));
  } else {
    message.mutable_relay()->set_call(std::move(bytes));
  }
  connection->Post(id, message, std::move(memfd), std::move(on_reply));
  return std::make_unique<RelayedCall>(std::move(connection), id);
}

RelayedCall::~RelayedCall() {
  if (is_finished_ || connection_->is_inherited() || connection_->TakeReply(id_)) return;
  v1::SessionMessage message;
  message.set_cancel(id_);
  connection_->Send(message);
}

absl::Status RelayedCall::Malformed() { return Unavailable("the daemon's reply is malformed"); }

absl::StatusOr<v1::RelayedResult> RelayedCall::TakeResult() {
  is_finished_ = true;
  const std::optional<Connection::Reply> reply = connection_->TakeReply(id_);
  if (!reply) return DaemonGone();
  ASSIGN_OR_RETURN(const std::string bytes, reply->message.has_result()
                                                ? reply->message.result()
                                                : ReadPayload(reply->descriptor, INT_MAX));
  v1::RelayedResult result;
  if (!result.ParseFromString(bytes)) return Malformed();
  RETURN_IF_ERROR(FromGrpc({static_cast<grpc::StatusCode>(result.error_code()), result.error()}));
  return result;
}

}  // namespace bufsrv::internal
