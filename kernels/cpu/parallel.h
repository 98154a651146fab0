// Spreads numbered tasks over threads that live for one call, so that none is left across a fork.
#ifndef BUFSRV_KERNELS_CPU_PARALLEL_H_
#define BUFSRV_KERNELS_CPU_PARALLEL_H_

#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace bufsrv::kernels {

class Tasks {
 public:
  static constexpr int kUsualThreads = 12;

  explicit Tasks(int64_t count, int most_threads = kUsualThreads)
      : count_(count), most_threads_(most_threads) {}

  // Runs `worker` on the calling thread and, if there are tasks enough to pay for them, on more:
  // `most_threads` in all. Returns the first failure, after which no task is handed out.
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

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_PARALLEL_H_
