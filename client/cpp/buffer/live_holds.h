#ifndef BUFSRV_CLIENT_CPP_BUFFER_LIVE_HOLDS_H_
#define BUFSRV_CLIENT_CPP_BUFFER_LIVE_HOLDS_H_

#include "absl/container/flat_hash_map.h"
#include "client/cpp/buffer/internals.h"
#include "client/cpp/session/connection.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// The process's holds. Many a program exits with some, and the daemon would retire them all. So at
// exit this tells the daemon of those that nothing can write to once the process has gone.
// Thread-safe.
class LiveHolds {
 public:
  static LiveHolds& Get();

  // The owner and the connection must last until Remove().
  void Add(const Owner& hold, Connection& connection, uint64_t request);
  void Remove(const Owner& hold);

 private:
  void NoteWhoMayWrite();
  void ReportUntouched();

  Mutex mutex_;
  absl::flat_hash_map<const Owner*, std::pair<Connection*, uint64_t>> holds_
      ABSL_GUARDED_BY(mutex_);
  bool has_exit_task_ ABSL_GUARDED_BY(mutex_) = false;
  // There is no GPU. The threads end before the socket closes.
  bool only_threads_write_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_LIVE_HOLDS_H_
