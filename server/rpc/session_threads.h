// The threads that read the session sockets, and run the jobs that come on them.
#ifndef BUFSRV_SERVER_RPC_SESSION_THREADS_H_
#define BUFSRV_SERVER_RPC_SESSION_THREADS_H_

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"

namespace bufsrv::server {

// One thread at a time watches a descriptor, and reads when that is ready. A job may wait for
// anything, since another thread always goes on watching.
//
// Waking a thread takes as long as a small kernel. So the thread that has read a job runs it, and
// it is the watch that passes to a thread that must first wake. Thread-safe.
class SessionThreads {
 public:
  // `read` must not wait. It may be called on two threads at once.
  SessionThreads(int fd, std::function<void()> read);
  // Waits for the jobs.
  ~SessionThreads();

  absl::Status Start();
  // Has `job` run at once. Returns false, and drops it, if no thread is free. Never waits.
  bool TryPost(std::function<void()> job);

 private:
  using Clock = std::chrono::steady_clock;

  void Run();
  // Sleeps until the descriptor is ready or the threads must stop, and reads.
  void Watch() const;
  // Reads without sleeping, until a job comes or a moment has passed.
  void Linger();

  const int fd_;
  const std::function<void()> read_;
  const Fd stop_;
  std::atomic<uint64_t> posted_ = 0;
  std::atomic<bool> has_lingerer_ = false;

  Mutex mutex_;
  // Each job has woken one thread, so there are always more awake and free than there are jobs.
  std::deque<std::function<void()>> jobs_ ABSL_GUARDED_BY(mutex_);
  std::vector<CondVar*> asleep_ ABSL_GUARDED_BY(mutex_);  // The last has the warmest caches.
  bool is_watched_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point last_job_ended_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_SESSION_THREADS_H_
