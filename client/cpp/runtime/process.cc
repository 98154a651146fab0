#include "client/cpp/runtime/process.h"

#include <pthread.h>

#include <csignal>
#include <memory>
#include <mutex>
#include <set>

#include "common/util/status.h"

namespace bufsrv::internal {
namespace {

constinit thread_local bool is_library_thread = false;

// Held across fork(), so that the child sees a whole set.
constinit std::mutex uninherited_mutex;

std::set<int>& Uninherited() { return OnePerProcess<std::set<int>>(); }

// The parent's set, for its child to close.
const std::set<int>* uninherited_at_fork = nullptr;

void BeforeFork() {
  uninherited_mutex.lock();
  uninherited_at_fork = &Uninherited();
}

void InForkingParent() { uninherited_mutex.unlock(); }

void InForkedChild() {
  for (const int fd : *uninherited_at_fork) close(fd);
  uninherited_mutex.unlock();
}

[[maybe_unused]] const int closes_sockets =
    pthread_atfork(BeforeFork, InForkingParent, InForkedChild);

}  // namespace

Hooks& hooks() {
  static constinit Hooks instance;
  return instance;
}

absl::StatusOr<Fd> OpenUninherited(absl::FunctionRef<absl::StatusOr<Fd>()> open) {
  const std::scoped_lock lock(uninherited_mutex);
  ASSIGN_OR_RETURN(Fd fd, open());
  Uninherited().insert(fd.get());
  return fd;
}

void ForgetUninherited(int fd) {
  const std::scoped_lock lock(uninherited_mutex);
  Uninherited().erase(fd);
}

absl::Status StartThread(std::function<void()> run) {
  using Function = std::function<void()>;
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  auto* const function = new Function(std::move(run));
  const auto start = [](void* argument) -> void* {
    is_library_thread = true;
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

bool OnLibraryThread() { return is_library_thread; }

}  // namespace bufsrv::internal
