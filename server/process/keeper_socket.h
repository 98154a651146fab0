#ifndef BUFSRV_SERVER_PROCESS_KEEPER_SOCKET_H_
#define BUFSRV_SERVER_PROCESS_KEEPER_SOCKET_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"
#include "keeper/keeper.pb.h"

namespace bufsrv::server {

// What the keeper has of a durable name.
struct Kept {
  keeper::Record record;
  Fd descriptor;  // invalid if the buffer has no bytes
};
using KeptNames = std::map<std::string, Kept>;

// One end of the stream socket between the serving process and its keeper. Every call blocks.
class KeeperSocket {
 public:
  explicit KeeperSocket(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  // For the serving process. Sends a note, with `descriptor` unless that is -1, and waits for the
  // keeper's answer. ResourceExhausted if the keeper has no room for the descriptor. If the socket
  // fails in mid-note, the process exits.
  //
  // Thread-safe: the keeper takes one note at a time, so callers queue here. They must hold no
  // lock.
  absl::Status Tell(const keeper::Note& note, int descriptor = -1);

  // For the keeper. Waits for the next note, which the keeper must then Answer(). Returns false
  // once the other end has closed; a note that was cut short is dropped.
  bool Listen(keeper::Note& note, Fd& descriptor) const;
  void Answer(bool taken) const;

 private:
  const Fd socket_;
  Mutex mutex_;  // the queue for the keeper; it guards nothing else
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_KEEPER_SOCKET_H_
