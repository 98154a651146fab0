#include "client/cpp/session/call.h"

#include <sched.h>

#include <climits>

#include "common/util/trace.h"
#include "common/wire/messages.h"
#include "common/wire/payload.h"

namespace bufsrv::internal {

absl::StatusOr<std::unique_ptr<PendingCall>> PendingCall::Start(
    std::shared_ptr<Connection> connection, const char* method,
    absl::Span<const google::protobuf::MessageLite* const> requests, std::function<void()> notify) {
  v1::SessionMessage message;
  v1::SessionMessage::Call& body = *message.mutable_call();
  for (const google::protobuf::MessageLite* request : requests) {
    if (const size_t bytes = request->ByteSizeLong(); bytes > kMaxMessageBytes) {
      return Invalid("the request has ", bytes, " bytes and the limit is ", kMaxMessageBytes);
    }
    request->SerializeToString(body.add_messages());
  }
  body.set_request_id(connection->NewRequestId());
  body.set_method(method);
  body.set_cpu(sched_getcpu());
  ASSIGN_OR_RETURN(Fd memfd, SpillPayload(body));
  auto call = std::make_unique<PendingCall>(std::move(connection), body.request_id());
  call->connection_->replies().Expect(call->id_, std::move(notify));
  call->connection_->Send(message, std::move(memfd));
  return call;
}

PendingCall::~PendingCall() {
  if (is_finished_ || connection_->is_inherited()) return;
  if (kept_ != nullptr) {
    connection_->replies().Abandon(id_, std::move(kept_));
    connection_->Wake();  // The reply may have come just now.
  } else if (connection_->replies().Take(id_)) {
    return;
  }
  v1::SessionMessage message;
  message.set_cancel(id_);
  connection_->Send(message);
}

absl::StatusOr<Reply> PendingCall::Finish(const Interruption& interruption, bool may_not_come) {
  const Trace trace("wait for the daemon");
  Replies& replies = connection_->replies();
  // The caller reads the socket too: the reply is usually sooner than a sleeping thread wakes, and
  // the session's thread may be held up in an unmap.
  const auto look = [&] {
    while (!replies.Wait(id_, absl::ZeroDuration())) {
      if (!connection_->ReadMessage()) return false;
    }
    return true;
  };
  // A daemon that has been idle may take some hundred microseconds to wake. A call that keeps
  // operands runs a kernel too.
  const absl::Time spin_end = MonotonicNow() + absl::Microseconds(kept_ != nullptr ? 1000 : 300);
  connection_->SetWakesOnMessage(false);
  while (!look() && MonotonicNow() < spin_end) sched_yield();
  connection_->SetWakesOnMessage(true);
  const auto pause = [&](const WaitState& state) {
    replies.Wait(id_, absl::FromChrono(state.longest));
  };
  RETURN_IF_ERROR(may_not_come
                      ? WaitUntil(look, pause, interruption, interruption.time_left()).status()
                      : connection_->Await(look, pause, interruption));
  is_finished_ = true;
  std::optional<Reply> reply = replies.Take(id_);
  if (!reply) {
    return connection_->alive() ? absl::DeadlineExceededError("no reply came") : DaemonGone();
  }
  v1::SessionMessage::Call& message = reply->message;
  RETURN_IF_ERROR(
      absl::Status(static_cast<absl::StatusCode>(message.error_code()), message.error()));
  if (message.is_in_memfd()) {
    RETURN_IF_ERROR(RestorePayload(message, std::exchange(reply->descriptor, Fd()), INT_MAX));
  }
  return *std::move(reply);
}

absl::StatusOr<Reply> Exchange(std::shared_ptr<Connection> connection, const char* method,
                               const google::protobuf::MessageLite& request,
                               const Interruption& interruption, bool may_not_come) {
  RETURN_IF_ERROR(connection->CheckWorthAsking(interruption));
  ASSIGN_OR_RETURN(const auto call, PendingCall::Start(std::move(connection), method, {&request}));
  return call->Finish(interruption, may_not_come);
}

absl::StatusOr<Fd> RequestDescriptor(const std::shared_ptr<Connection>& connection, uint64_t holder,
                                     const Interruption& interruption) {
  v1::Holder request;
  request.set_session_id(connection->session_id());
  request.set_hold_id(holder);
  ASSIGN_OR_RETURN(Reply reply, Exchange(connection, "Map", request, interruption));
  if (!reply.descriptor.valid()) return NoDescriptor();
  return std::move(reply.descriptor);
}

}  // namespace bufsrv::internal
