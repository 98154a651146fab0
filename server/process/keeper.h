// The process that `bufsrv serve` starts as. It forks the serving process, and forks it again when
// it dies. It has no thread and never touches CUDA, so a fork is safe, and brings the durable names
// along.
#ifndef BUFSRV_SERVER_PROCESS_KEEPER_H_
#define BUFSRV_SERVER_PROCESS_KEEPER_H_

#include <array>
#include <functional>

#include "absl/time/time.h"
#include "common/wire/address.h"
#include "server/process/keeper_socket.h"

namespace bufsrv::server {

class Keeper {
 public:
  struct Options {
    const Address& address;
    int signals;                   // a signalfd that is readable when it is time to stop
    int lifeline;                  // end of file here also stops the daemon; may be -1
    std::array<int, 2> listeners;  // where clients wait during a restart
    // Runs in the child. It tells the keeper when it is ready, and when it is stopping.
    std::function<absl::Status(KeeperSocket&, KeptNames)> serve;
    // Runs when the first child is ready.
    std::function<absl::Status()> on_ready;
  };

  explicit Keeper(Options options) : options_(std::move(options)) {}

  // Returns when the daemon has stopped, or if the first child does not start.
  absl::Status Run();

 private:
  // Forks one serving process, and returns when it has exited. Sets `ready` if it became ready.
  absl::Status RunChild(bool& ready);
  [[noreturn]] void BeChild(pid_t keeper, Fd socket);
  // Handles the child's notes until its socket closes, and passes on a request to stop. Returns the
  // failure that the child reported, if any, or that of on_ready.
  absl::Status Attend(const KeeperSocket& socket, pid_t child, bool& ready);
  // Stores a durable name. Returns false if its descriptor did not arrive, or too few would be
  // left.
  bool Keep(keeper::Record record, Fd descriptor);
  // Waits for `fd`, which may be -1, and for a reason to stop. Returns whether `fd` is readable.
  bool Await(int fd, absl::Duration limit);
  void WritePid(pid_t child) const;

  const Options options_;
  KeptNames names_;
  bool started_ = false;
  bool stopping_ = false;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_KEEPER_H_
