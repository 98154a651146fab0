#ifndef BUFSRV_SERVER_RPC_LISTENER_H_
#define BUFSRV_SERVER_RPC_LISTENER_H_

#include <sys/types.h>

#include <functional>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/util/fd.h"

namespace bufsrv::server {

// The process's reserve of descriptors is the numbers between its soft and hard limits. A
// descriptor there stays usable, and when it is closed no other code can take its number. This
// function calls `open`, which must not block, with the soft limit raised. Then it puts the soft
// limit back, at least `reserved` below the hard limit. Thread-safe.
void UsingReserve(absl::FunctionRef<void()> open, int reserved = 0);

// Owns a listening socket, accepts its connections, and checks each peer's credentials. Not
// thread-safe. The daemon uses one for gRPC's socket too, because gRPC cannot name its peer, and
// version 1.51 stops listening for good when descriptors run out.
class Listener {
 public:
  // Receives each accepted socket, which is non-blocking. If `allowed` is a failure, the function
  // may send that to the peer, and must close the socket before it returns.
  using Greet = std::function<void(Fd socket, const absl::Status& allowed)>;

  // If `reserved` is above 0, makes a reserve of that many descriptors, and serves connections from
  // it when all others are in use.
  Listener(Fd listener, std::optional<gid_t> group, Greet greet, int reserved = 0);

  int fd() const { return listener_.get(); }
  // Receives a listening socket from `sender`, and listens at that one from now on.
  void ReplaceFrom(int sender);
  // Accepts one connection and passes it to `greet`, with CheckClient()'s result, or with
  // ResourceExhausted if descriptors have run out. Call it when fd() is readable.
  void Accept();

 private:
  Fd listener_;
  const std::optional<gid_t> group_;
  const Greet greet_;
  const int reserved_;
  Fd spare_;  // closed to make room for refusing a client
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_LISTENER_H_
