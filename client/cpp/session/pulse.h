#ifndef BUFSRV_CLIENT_CPP_SESSION_PULSE_H_
#define BUFSRV_CLIENT_CPP_SESSION_PULSE_H_

#include <sys/types.h>

#include <atomic>
#include <chrono>

#include "common/util/mutex.h"

namespace bufsrv::internal {

// Tells a daemon that is busy from one that does not answer at all. Only a call that is past its
// deadline asks: silence is never taken for death. Thread-safe.
class Pulse {
 public:
  struct Reading {
    bool is_silent;
    bool needs_ping;  // The caller must send a message that the daemon answers at once.
  };
  // The daemon is silent if its process is stopped, or a ping has gone unanswered for a while.
  // `server` is its pid as it has told us, and `keeper` its parent's as we see it.
  Reading Take(pid_t server, pid_t keeper);

  void NoteAnswer() { awaits_answer_ = false; }
  bool awaits_answer() const { return awaits_answer_; }

 private:
  std::atomic<bool> awaits_answer_ = false;
  Mutex mutex_;
  std::chrono::steady_clock::time_point pinged_at_ ABSL_GUARDED_BY(mutex_);
  bool was_stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_PULSE_H_
