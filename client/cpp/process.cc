#include "client/cpp/process.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <set>

#include "absl/synchronization/mutex.h"
#include "common/status.h"

namespace bufsrv::internal {
namespace {

std::atomic<bool> forked = false;

struct Sockets {
  std::mutex mutex;  // not Abseil's, which cannot be unlocked in a forked child
  std::set<int> fds;
  bool ever_opened = false;
};

Sockets& sockets() {
  static Sockets* const instance = [] {
    auto* made = new Sockets;
    const auto in_child = [] {
      forked = sockets().ever_opened;
      for (const int fd : sockets().fds) close(fd);
      sockets().fds.clear();
      sockets().mutex.unlock();
    };
    pthread_atfork([] { sockets().mutex.lock(); }, [] { sockets().mutex.unlock(); }, in_child);
    return made;
  }();
  return *instance;
}

struct Exit {
  absl::Mutex mutex;
  bool begun ABSL_GUARDED_BY(mutex) = false;
};

Exit& exit_state() {
  static auto* const instance = new Exit;
  return *instance;
}

}  // namespace

Hooks& hooks() {
  static Hooks instance;
  return instance;
}

absl::Status Interruption::Check() const {
  if (client_closed_ != nullptr && *client_closed_) return Invalid("the client is closed");
  return hooks().interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

bool IsForked() { return forked.load(std::memory_order_relaxed); }

absl::Status CheckNotForked() {
  if (!IsForked()) return absl::OkStatus();
  return Unavailable(
      "this process was forked from one that had connected to bufsrv, and neither gRPC nor CUDA "
      "survives a fork; start it with 'spawn' or 'forkserver'");
}

absl::StatusOr<Fd> OpenUninherited(absl::FunctionRef<absl::StatusOr<Fd>()> open) {
  const std::scoped_lock lock(sockets().mutex);
  ASSIGN_OR_RETURN(Fd fd, open());
  sockets().fds.insert(fd.get());
  sockets().ever_opened = true;
  return fd;
}

void ForgetUninherited(int fd) {
  const std::scoped_lock lock(sockets().mutex);
  sockets().fds.erase(fd);
}

void UnlessExiting(absl::FunctionRef<void()> work) {
  Exit& exit = exit_state();
  absl::ReaderMutexLock lock(&exit.mutex);
  if (!exit.begun) work();
}

void GuardExit() {
  // Exit handlers run newest first, so this one runs before the CUDA runtime's.
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (IsForked()) return;
    Exit& exit = exit_state();
    absl::MutexLock lock(&exit.mutex);
    exit.begun = true;
  });
}

}  // namespace bufsrv::internal
