// A real daemon, in another process: the bufsrv program that lies beside the test.
#ifndef BUFSRV_TESTS_CPP_DAEMON_H_
#define BUFSRV_TESTS_CPP_DAEMON_H_

#include <sys/types.h>

#include <string>

#include "absl/functional/function_ref.h"

namespace bufsrv::test {

class Daemon {
 public:
  // In a temporary folder; or in an earlier daemon's.
  explicit Daemon(std::string folder = "");
  ~Daemon();

  const std::string& folder() const { return folder_; }
  // The process that serves, which its keeper replaces after a crash. 0 if none is recorded.
  pid_t ServerPid() const;
  // Returns its exit status, or -1 if it is not running.
  int End(int signal);
  // Runs `work` while the daemon is stopped by a signal, and so handles no message.
  void WhilePaused(absl::FunctionRef<void()> work) const;

 private:
  std::string folder_;
  pid_t pid_ = 0;
};

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_DAEMON_H_
