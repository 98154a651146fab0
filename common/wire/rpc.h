// What every user of gRPC here shares.
#ifndef BUFSRV_COMMON_WIRE_RPC_H_
#define BUFSRV_COMMON_WIRE_RPC_H_

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <memory>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv {

std::shared_ptr<grpc::Channel> OpenChannel(const Address& address);

grpc::Status ToGrpc(const absl::Status& status);
// A failure of the transport, whatever its code, becomes Unavailable.
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_RPC_H_
