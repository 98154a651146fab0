// Releases things once the GPU work that may use them has ended, without making the caller wait.
// It serves both a buffer's hold and a frame's slot, and knows about neither.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_COMPLETION_QUEUE_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_COMPLETION_QUEUE_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/container/btree_map.h"
#include "client/cpp/runtime/fence.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// Something to do after GPU work. It may be finished and destroyed on any thread.
class Completion {
 public:
  virtual ~Completion() = default;

 private:
  friend class CompletionQueue;

  // Called at most once, before the others, if the work is still running when it is marked. Returns
  // true if it has arranged for the GPU itself to signal those who wait, so that Finish() is not
  // urgent.
  virtual bool OnPending(const Fence& fence, Stream stream) = 0;
  // Whether the GPU has given that signal. It must not call the driver.
  virtual bool IsSignalled() const { return false; }
  // Called once, when no GPU can be running the work. `work` is a failure if a context has failed.
  // This must not block, or poll the queue. Whatever may block, such as an unmap, belongs in the
  // destructor.
  virtual void Finish(const absl::Status& work) = 0;

  Fence fence_;
  std::once_flag finished_;
};

// Completions whose work could not be marked, as during a graph capture. Thread-safe.
class DeferredCompletions {
 public:
  // Marks the work that `stream` names, and submits the completion to the queue. If the work cannot
  // be marked now, it keeps the completion.
  void SubmitOrDefer(std::shared_ptr<Completion> completion, Device device, Stream stream);
  // Does the same to drop `object` after the work.
  void DropAfterWork(std::shared_ptr<void> object, Device device, Stream stream);
  // Moves the deferred completions to `heir`.
  void HandOver(DeferredCompletions& heir);
  // Submits the deferred completions, to follow all of the process's work. It does nothing on
  // the library's own threads, since only on the program's can the hooks see a capture.
  void Retry() {
    if (has_any_.load(std::memory_order_relaxed)) RetryAll();
  }

 private:
  void Keep(std::shared_ptr<Completion> completion);
  std::vector<std::shared_ptr<Completion>> TakeAll();
  void RetryAll();

  Mutex mutex_;
  std::vector<std::shared_ptr<Completion>> kept_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_any_ = false;
};

// One for the process. Its thread starts with the first pending completion, polls while there is
// any, and otherwise sleeps. Thread-safe: it calls neither the driver nor Finish() under its lock.
class CompletionQueue {
 public:
  static CompletionQueue& Get();

  // Finishes the completion when the fence is reached: at once, if it is not pending. Never waits
  // for the GPU. `fence` is what Fence::Mark() has just given for `stream`.
  void Submit(const std::shared_ptr<Completion>& completion, Fence fence, Stream stream);

  // Both finish the completions whose work has ended, and return once that is done, whichever
  // thread does it. PollUrgent() skips those that the GPU signals, and stops early in a long
  // backlog.
  void PollUrgent();
  void PollAll();

  // The deferred completions that every call to the library retries.
  DeferredCompletions& deferred() { return deferred_; }

 private:
  using List = absl::btree_map<uint64_t, std::shared_ptr<Completion>>;  // the oldest first

  static void Finish(Completion& completion, const absl::Status& work);
  void Add(std::shared_ptr<Completion> completion, bool is_signalled);
  // Finishes the list's completions whose work has ended. It stops after `most_running` others.
  void Poll(List CompletionQueue::* list, size_t most_running);
  void Run();

  DeferredCompletions deferred_;
  Mutex mutex_;
  CondVar wake_;
  List urgent_ ABSL_GUARDED_BY(mutex_);
  List signalled_ ABSL_GUARDED_BY(mutex_);
  uint64_t added_ ABSL_GUARDED_BY(mutex_) = 0;
  bool has_thread_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_idle_ ABSL_GUARDED_BY(mutex_) = false;  // The thread sleeps until it is woken.
  GrowingNap nap_ ABSL_GUARDED_BY(mutex_);        // between two polls of `urgent_`
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_COMPLETION_QUEUE_H_
