// gRPC helpers for the commands.
#ifndef BUFSRV_SERVER_RPC_GRPC_CLIENT_H_
#define BUFSRV_SERVER_RPC_GRPC_CLIENT_H_

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Connects to the daemon's gRPC socket, without waiting for an answer. The channel never connects
// again, so it cannot come to talk to another daemon.
absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const Address& address);

// Returns a deadline for gRPC, on the monotonic clock.
gpr_timespec DeadlineIn(absl::Duration timeout);

// A failure of the transport, whatever its code, becomes Unavailable.
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_GRPC_CLIENT_H_
