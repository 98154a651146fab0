#include "server/rpc/grpc_client.h"

#include <grpcpp/create_channel_posix.h>

#include "absl/strings/match.h"
#include "common/wire/session_socket.h"

namespace bufsrv::server {

gpr_timespec DeadlineIn(absl::Duration timeout) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(absl::ToInt64Nanoseconds(timeout), GPR_TIMESPAN));
}

absl::StatusOr<AdminClient> AdminClient::Open(const Address& address, absl::Duration timeout) {
  // Checks the daemon's user, which gRPC cannot do, and explains a failure to connect.
  RETURN_IF_ERROR(SessionSocket::Connect(address).status());
  ASSIGN_OR_RETURN(Fd socket, ConnectTo(address.grpc_socket(), SOCK_STREAM));
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  const auto channel =
      grpc::CreateCustomInsecureChannelFromFd("bufsrv", socket.Release(), arguments);
  return AdminClient(address, v1::BufferService::NewStub(channel), timeout);
}

std::unique_ptr<grpc::ClientContext> AdminClient::Context() const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->set_deadline(DeadlineIn(timeout_));
  return context;
}

absl::Status AdminClient::Outcome(const grpc::Status& status) const {
  // A daemon that refuses a gRPC connection can only close it. The session socket gives a reason.
  if (status.error_code() == grpc::UNAVAILABLE) {
    const absl::StatusOr<Greeting> greeting = ReadGreeting(address_, absl::Seconds(1));
    if (greeting.ok() && absl::StrContains(greeting->refusal, "descriptors")) {
      return absl::ResourceExhaustedError(greeting->refusal);
    }
  }
  switch (status.error_code()) {
    case grpc::UNAVAILABLE:
    case grpc::CANCELLED:
    case grpc::UNKNOWN:
    case grpc::INTERNAL:
      return Unavailable("the daemon could not serve this call: ", status.error_message());
    case grpc::UNIMPLEMENTED:
      return Unavailable("the daemon has no such call; `bufsrv doctor` compares the versions");
    case grpc::DEADLINE_EXCEEDED:
      return absl::DeadlineExceededError(absl::StrCat("the daemon gave no answer within ",
                                                      absl::FormatDuration(timeout_),
                                                      "; it may be paused"));
    default:
      return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
}

}  // namespace bufsrv::server
