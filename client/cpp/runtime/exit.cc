#include "client/cpp/runtime/exit.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "absl/time/clock.h"
#include "client/cpp/runtime/process.h"
#include "common/util/clock.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {
namespace {

struct Exit {
  std::vector<ExitTask> NewestFirst() {
    MutexLock lock(&mutex);
    return {tasks.rbegin(), tasks.rend()};
  }

  Mutex mutex;
  std::vector<ExitTask> tasks ABSL_GUARDED_BY(mutex);
  std::atomic<bool> is_guarded = false;
  std::atomic<bool> begun = false;

  std::shared_mutex work;  // The library's threads share it while they work.
  std::atomic<bool> stops_work = false;
};

Exit& exit_state() { return OnePerProcess<Exit>(); }

void BeginExit() {
  Exit& exit = exit_state();
  if (exit.begun.exchange(true)) return;
  for (const ExitTask& task : exit.NewestFirst()) task.early();
  exit.stops_work = true;
  // An unmap waits for running kernels, and one of those may never end.
  const absl::Time deadline = MonotonicNow() + absl::Seconds(5);
  while (!std::unique_lock(exit.work, std::try_to_lock) && MonotonicNow() < deadline) {
    absl::SleepFor(absl::Microseconds(100));
  }
}

__attribute__((destructor)) void EndExit() {
  Exit& exit = exit_state();
  if (!exit.begun) return;
  for (const ExitTask& task : exit.NewestFirst()) task.late();
}

}  // namespace

void AddExitTask(ExitTask task) {
  std::atexit(BeginExit);
  Exit& exit = exit_state();
  MutexLock lock(&exit.mutex);
  exit.tasks.push_back(task);
}

bool UnlessExiting(absl::FunctionRef<void()> work) {
  Exit& exit = exit_state();
  if (exit.stops_work) return false;
  const std::shared_lock lock(exit.work);
  if (exit.stops_work) return false;
  work();
  return true;
}

void GuardExit() {
  // Exit handlers run newest first, so this one runs before the CUDA runtime's.
  if (!exit_state().is_guarded.exchange(true)) std::atexit(BeginExit);
}

}  // namespace bufsrv::internal
