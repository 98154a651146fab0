// gRPC helpers for the daemon, the library and the commands.
#ifndef BUFSRV_COMMON_WIRE_RPC_H_
#define BUFSRV_COMMON_WIRE_RPC_H_

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/wire/address.h"

namespace bufsrv {

// Connects to the daemon's gRPC socket, without waiting for an answer. The channel never connects
// again, so it cannot come to talk to another daemon.
absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const Address& address);

// Returns a deadline for gRPC, on the monotonic clock.
gpr_timespec DeadlineIn(absl::Duration timeout);

grpc::Status ToGrpc(const absl::Status& status);
// A failure of the transport, whatever its code, becomes Unavailable.
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_RPC_H_
