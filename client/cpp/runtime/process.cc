#include "client/cpp/runtime/process.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <memory>
#include <mutex>
#include <set>

#include "common/util/status.h"

namespace bufsrv::internal {
namespace {

std::atomic<bool> forked = false;
std::atomic<bool> has_forked = false;

struct Sockets {
  std::mutex mutex;  // held across fork(), so that the child sees a whole set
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
    const auto before = [] {
      sockets().mutex.lock();
      has_forked = true;
    };
    pthread_atfork(before, [] { sockets().mutex.unlock(); }, in_child);
    return made;
  }();
  return *instance;
}

}  // namespace

Hooks& hooks() {
  static Hooks instance;
  return instance;
}

bool IsForked() { return forked.load(std::memory_order_relaxed); }

bool HasForked() { return has_forked; }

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

absl::Status StartThread(std::function<void()> run) {
  using Function = std::function<void()>;
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  auto* const function = new Function(std::move(run));
  const auto start = [](void* argument) -> void* {
    (*std::unique_ptr<Function>(static_cast<Function*>(argument)))();
    return nullptr;
  };
  pthread_t thread = {};
  const int error = pthread_create(&thread, nullptr, start, function);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) {
    delete function;
    return SystemError(error, "starting a thread");
  }
  pthread_detach(thread);
  return absl::OkStatus();
}

}  // namespace bufsrv::internal
