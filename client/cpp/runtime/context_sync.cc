#include "client/cpp/runtime/context_sync.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <thread>

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_driver.h"
#include "common/util/mutex.h"
#include "common/util/status.h"

namespace bufsrv::internal {

// One context's thread. Requests are numbered from 1, and one cuCtxSynchronize() serves all that
// came before it began.
class ContextSync::Waiter {
 public:
  explicit Waiter(CUcontext context) : context_(context) {}

  uint64_t Ask() {
    mutex_.Lock();
    const bool was_free = ended_ == asked_;
    const uint64_t number = ++asked_;
    if (!has_thread_) has_thread_ = StartThread([this] { Run(); }).ok();
    wake_.Signal();
    mutex_.Unlock();
    if (was_free) {
      while (begun_ < number && has_thread_) std::this_thread::yield();
      // Time for it to get into the driver, and to come back if the GPU is idle.
      YieldUntil([&] { return ended_ >= number; }, std::chrono::microseconds(50));
    }
    if (!has_thread_) WaitOnce();  // None could start, or the process is exiting.
    return number;
  }

  absl::StatusOr<bool> HasEnded(uint64_t number) {
    if (ended_ < number) return false;
    if (ended_well_ >= number) return true;
    MutexLock lock(&mutex_);
    RETURN_IF_ERROR(failure_);
    return true;
  }

 private:
  template <typename Condition>
  static void YieldUntil(Condition condition, std::chrono::microseconds longest) {
    const auto deadline = std::chrono::steady_clock::now() + longest;
    while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }

  // Returns false if the driver could not tell, as during a graph capture.
  bool WaitOnce() {
    const auto scope = gpu::Scope::Enter(context_);
    const uint64_t serves = begun_ = asked_.load();
    absl::Status status = scope.status();
    if (scope.ok()) {
      status = gpu::Check(gpu::driver().ctx_synchronize(), "this process's GPU work has failed");
    }
    if (!status.ok() && !gpu::IsContextFailure(status)) return false;
    MutexLock lock(&mutex_);
    failure_.Update(status);
    if (status.ok()) ended_well_ = std::max(ended_well_.load(), serves);
    ended_ = std::max(ended_.load(), serves);
    return true;
  }

  void Run() {
    for (bool could_tell = true; UnlessExiting([&] { could_tell = WaitOnce(); });) {
      if (!could_tell) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      // Marks come in bursts, and waking takes longer than the wait for an idle GPU.
      YieldUntil([&] { return ended_ < asked_; }, std::chrono::microseconds(100));
      MutexLock lock(&mutex_);
      while (ended_ == asked_) wake_.Wait(&mutex_);
    }
    MutexLock lock(&mutex_);
    has_thread_ = false;
  }

  CUctx_st* const context_;
  Mutex mutex_;
  CondVar wake_;
  std::atomic<bool> has_thread_ = false;
  std::atomic<uint64_t> asked_ = 0;
  std::atomic<uint64_t> begun_ = 0;
  std::atomic<uint64_t> ended_ = 0;
  std::atomic<uint64_t> ended_well_ = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

ContextSync ContextSync::Start(CUcontext context) {
  struct Waiters {
    Mutex mutex;
    std::map<CUcontext, Waiter> all;
  };
  GuardExit();
  auto& [mutex, all] = OnePerProcess<Waiters>();
  mutex.Lock();
  Waiter& waiter = all.try_emplace(context, context).first->second;
  mutex.Unlock();
  return {waiter, waiter.Ask()};
}

absl::StatusOr<bool> ContextSync::HasEnded() const { return waiter_->HasEnded(number_); }

}  // namespace bufsrv::internal
