// The process that `bufsrv serve` starts as. It forks the serving process, and forks it again when
// it dies. The keeper starts no thread and never touches CUDA, so a fork is safe. Each child
// inherits the durable names.
#ifndef BUFSRV_SERVER_PROCESS_KEEPER_H_
#define BUFSRV_SERVER_PROCESS_KEEPER_H_

#include <array>
#include <functional>
#include <optional>

#include "absl/time/time.h"
#include "server/process/keeper_socket.h"
#include "server/process/runtime_folder.h"

namespace bufsrv::server {

// What the serving process inherits from its keeper.
struct Inheritance {
  KeeperSocket& keeper;
  KeptNames names;
  Fd counter_file;
  std::array<Fd, 2> listeners;  // as RuntimeFolder has them
  // When the daemon moves to a new folder, the new listeners come here, one to a packet, in that
  // order.
  Fd moves;
  bool is_orphan;
};

class Keeper {
 public:
  struct Options {
    std::optional<gid_t> group;
    int signals;   // a signalfd that is readable when it is time to stop
    int lifeline;  // end of file here also stops the daemon; may be -1
    // Runs in the child. It tells the keeper when it is ready, and when it is stopping.
    std::function<absl::Status(Inheritance)> serve;
    // Runs when the first child is ready.
    std::function<absl::Status()> on_ready;
  };

  Keeper(RuntimeFolder folder, Options options)
      : options_(std::move(options)), home_(folder.address()), folder_(std::move(folder)) {}

  // Listens in the folder, and runs serving processes. Clients queue at the sockets during a
  // restart. Returns when the daemon has stopped, or if the first child does not start.
  absl::Status Run();

 private:
  absl::Status RunChildren();
  // Forks one serving process, and returns when it has exited. Sets `ready` if it became ready.
  absl::Status RunChild(bool& ready);
  [[noreturn]] void BeChild(pid_t keeper, Fd socket, Fd moves);
  // Handles the child's notes until its socket closes, and passes on a request to stop. Returns the
  // failure that the child reported, if any, or that of on_ready.
  absl::Status HandleNotes(const KeeperSocket& socket, bool& ready);
  // Stores a durable name. Returns false if its descriptor did not arrive, or too few would be
  // left.
  bool Keep(keeper::Record record, Fd descriptor);
  // Waits for `fd`, which may be -1, and for a reason to stop. Returns whether `fd` is readable.
  bool Await(int fd, absl::Duration limit);
  // Makes the daemon an orphan (see OrphanFolder) if clients can no longer reach its sockets.
  void MoveIfFolderIsLost();
  absl::Status MoveTo(const Address& moved);
  bool is_orphan() const { return folder_.address().folder() != home_.folder(); }

  const Options options_;
  const Address home_;
  RuntimeFolder folder_;
  Fd counter_file_ = folder_.OpenLockFile();  // shared by all children: see Counter
  pid_t child_ = 0;
  Fd moves_;  // to the child, while there is one
  KeptNames names_;
  bool started_ = false;
  bool stopping_ = false;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_KEEPER_H_
