#ifndef BUFSRV_SERVER_RPC_LISTENER_H_
#define BUFSRV_SERVER_RPC_LISTENER_H_

#include <sys/types.h>

#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "common/util/fd.h"

namespace bufsrv::server {

// Owns a listening socket, accepts its connections, and checks each peer's credentials. Not
// thread-safe. The daemon uses one for gRPC's socket too, because gRPC cannot name its peer, and
// version 1.51 stops listening for good when descriptors run out.
class Listener {
 public:
  // Receives each accepted socket, which is non-blocking, and CheckClient()'s verdict on its peer.
  using Greet = std::function<void(Fd socket, const absl::Status& allowed)>;

  Listener(Fd listener, std::optional<gid_t> group, Greet greet);

  int fd() const { return listener_.get(); }
  // Listens at another socket from now on.
  void Replace(Fd listener) { listener_ = std::move(listener); }
  // Accepts one connection and passes it to `greet`. If descriptors have run out, it closes the
  // connection instead. Call it when fd() is readable.
  void Accept();

 private:
  Fd listener_;
  const std::optional<gid_t> group_;
  const Greet greet_;
  Fd spare_;  // closed to make room for turning a client away
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_LISTENER_H_
