#include "kernels/cpu/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <vector>

#include "common/util/mutex.h"

namespace bufsrv::kernels {
namespace {

int64_t ThreadsFor(int64_t tasks, int64_t most) {
  if (tasks < 4) return 1;
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return std::min({tasks / 2, most, known ? CPU_COUNT(&allowed) : most});
}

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
  // Not std::thread: at the limit of threads it throws, and this just does with fewer.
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

}  // namespace bufsrv::kernels
