#include "server/rpc/grpc_client.h"

#include <grpcpp/create_channel_posix.h>

#include "common/util/status.h"
#include "common/wire/messages.h"
#include "common/wire/session_socket.h"

namespace bufsrv::server {

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const Address& address) {
  ASSIGN_OR_RETURN(Fd socket, ConnectTo(address.grpc_socket(), SOCK_STREAM));
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return grpc::CreateCustomInsecureChannelFromFd("bufsrv", socket.Release(), arguments);
}

gpr_timespec DeadlineIn(absl::Duration timeout) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(absl::ToInt64Nanoseconds(timeout), GPR_TIMESPAN));
}

absl::Status FromGrpc(const grpc::Status& status) {
  switch (status.error_code()) {
    case grpc::UNAVAILABLE:
    case grpc::CANCELLED:
    case grpc::UNKNOWN:
    case grpc::INTERNAL:
      return Unavailable("the daemon could not serve this call: ", status.error_message());
    case grpc::UNIMPLEMENTED:
      return Unavailable("the daemon has no such call; `bufsrv doctor` compares the versions");
    default:
      return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
}

}  // namespace bufsrv::server
