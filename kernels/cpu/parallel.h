// Spreads work over several threads.
#ifndef BUFSRV_KERNELS_CPU_PARALLEL_H_
#define BUFSRV_KERNELS_CPU_PARALLEL_H_

#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace bufsrv::kernels {

// Numbered tasks, for threads that live for one call.
class Tasks {
 public:
  static constexpr int kUsualThreads = 12;

  explicit Tasks(int64_t count, int most_threads = kUsualThreads)
      : count_(count), most_threads_(most_threads) {}

  // Runs `worker` on the calling thread and, if there are enough tasks, on up to `most_threads` in
  // all. Returns the first failure, after which no task is handed out.
  absl::Status Run(absl::FunctionRef<absl::Status()> worker);

  // For workers: the next task, if any is left.
  std::optional<int64_t> Take() {
    const int64_t task = next_++;
    return task < count_ ? std::optional(task) : std::nullopt;
  }

 private:
  const int64_t count_;
  const int most_threads_;
  std::atomic<int64_t> next_ = 0;
};

// Runs `lead` on the calling thread, and meanwhile `help` on each of a few other threads. It is for
// work that takes about as long as starting a thread, so these are kept, asleep; a forked child
// starts its own. Returns when `lead` and every `help` that began have returned.
//
// `lead` must be able to do all the work: helpers may come late, and none comes while they serve
// another caller.
void RunWithHelpers(absl::FunctionRef<void()> lead, absl::FunctionRef<void()> help);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_PARALLEL_H_
