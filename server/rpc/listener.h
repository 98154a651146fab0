#ifndef BUFSRV_SERVER_RPC_LISTENER_H_
#define BUFSRV_SERVER_RPC_LISTENER_H_

#include <sys/types.h>

#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "common/util/fd.h"

namespace bufsrv::server {

// A listening socket, and the check of who comes through it. gRPC's socket has one too: gRPC cannot
// name its peer, and version 1.51 stops listening for good when descriptors run out.
class Listener {
 public:
  // Takes a socket that does not block, and whether its peer may use the daemon.
  using Greet = std::function<void(Fd socket, const absl::Status& allowed)>;

  Listener(Fd listener, std::optional<gid_t> group, Greet greet);

  int fd() const { return listener_.get(); }
  // Call it when fd() is readable.
  void Accept();

 private:
  const Fd listener_;
  const std::optional<gid_t> group_;
  const Greet greet_;
  Fd spare_;  // closed to make room for turning a client away
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_LISTENER_H_
