#include "kernels/cpu/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <vector>

#include "common/util/fork.h"
#include "common/util/mutex.h"

namespace bufsrv::kernels {
namespace {

// Four helpers and the caller together saturate the bus to a GPU.
constexpr int kMostHelpers = 4;

// How many cores this thread may run on, up to `most`.
int64_t CountCores(int64_t most) {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return known ? std::min<int64_t>(most, CPU_COUNT(&allowed)) : most;
}

int64_t ThreadsFor(int64_t tasks, int64_t most) {
  return tasks < 4 ? 1 : CountCores(std::min(tasks / 2, most));
}

// The thread pool of RunWithHelpers(). Its threads never exit. It is lock-free, since helpers that
// wake together would contend for a lock and sleep again.
class Helpers {
 public:
  void Run(absl::FunctionRef<void()> lead, absl::FunctionRef<void()> help) {
    if (is_taken_.exchange(true)) return lead();
    if (threads_ < kMostHelpers) StartThreads();
    help_ = &help;
    ++calls_;
    calls_.notify_all();
    lead();
    // A helper registers before it reads `help_`, so either it reads null or the caller waits.
    help_ = nullptr;
    while (helping_ > 0) sched_yield();
    is_taken_ = false;
  }

 private:
  void StartThreads() {
    const int64_t wanted = CountCores(kMostHelpers + 1) - 1;
    if (threads_ >= wanted) return;
    const auto start = [](void* self) -> void* { static_cast<Helpers*>(self)->Serve(); };
    // The program's signals are not for these threads.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; threads_ < wanted && pthread_create(&thread, nullptr, start, this) == 0;
         ++threads_) {
      pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void Serve() {
    for (int seen = 0;;) {
      calls_.wait(seen);
      seen = calls_;
      ++helping_;
      if (const absl::FunctionRef<void()>* const help = help_) (*help)();
      --helping_;
    }
  }

  std::atomic<bool> is_taken_ = false;
  int threads_ = 0;  // belongs to the caller that has set `is_taken_`
  std::atomic<const absl::FunctionRef<void()>*> help_ = nullptr;
  std::atomic<int> calls_ = 0;
  std::atomic<int> helping_ = 0;
};

}  // namespace

absl::Status Tasks::Run(absl::FunctionRef<absl::Status()> worker) {
  const int64_t wanted = ThreadsFor(count_, most_threads_);
  if (wanted == 1) return worker();

  Mutex mutex;
  absl::Status result;
  auto work = [&] {
    const absl::Status status = worker();
    if (!status.ok()) next_ = count_;
    MutexLock lock(&mutex);
    result.Update(status);
  };
  // std::thread throws at the limit of threads. With pthreads, the work goes on with fewer.
  std::vector<pthread_t> threads;
  const auto start = [](void* function) -> void* {
    (*static_cast<decltype(work)*>(function))();
    return nullptr;
  };
  for (int64_t i = 1; i < wanted; ++i) {
    if (pthread_t thread; pthread_create(&thread, nullptr, start, &work) == 0) {
      threads.push_back(thread);
    }
  }
  work();
  for (const pthread_t thread : threads) pthread_join(thread, nullptr);
  return result;
}

void RunWithHelpers(absl::FunctionRef<void()> lead, absl::FunctionRef<void()> help) {
  OnePerProcess<Helpers>().Run(lead, help);
}

}  // namespace bufsrv::kernels
