#ifndef BUFSRV_CLIENT_CPP_SESSION_RPC_LINK_H_
#define BUFSRV_CLIENT_CPP_SESSION_RPC_LINK_H_

#include <memory>
#include <optional>

#include "bufsrv/v1/bufsrv.grpc.pb.h"
#include "common/util/mutex.h"
#include "common/wire/address.h"

namespace bufsrv::internal {

using Stub = v1::BufferService::Stub;

// A session's gRPC connection. It leads to the daemon that has the session, even after another has
// taken over the address. Thread-safe.
class RpcLink {
 public:
  // Call it before the session connects.
  explicit RpcLink(Address address)
      : address_(std::move(address)), session_socket_(IdOfFile(address_.session_socket())) {}

  const Address& address() const { return address_; }
  // Whether the address still leads to that daemon.
  bool IsAtItsAddress() const;

  // Connects if need be. Unavailable if that would reach another daemon.
  absl::StatusOr<std::shared_ptr<Stub>> Connect();
  // Has the next call connect anew if it can. A daemon that is out of descriptors closes
  // connections.
  void NoteFailure();

 private:
  const Address address_;
  const std::optional<FileId> session_socket_;
  Mutex mutex_;
  std::shared_ptr<Stub> stub_ ABSL_GUARDED_BY(mutex_);
  bool is_in_doubt_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_RPC_LINK_H_
