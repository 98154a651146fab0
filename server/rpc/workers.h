// The threads that read the session sockets, and run the calls that may wait.
#ifndef BUFSRV_SERVER_RPC_WORKERS_H_
#define BUFSRV_SERVER_RPC_WORKERS_H_

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"

namespace bufsrv::server {

// One thread at a time polls an epoll set, and reads when it is ready. Each job has a thread to
// itself, and so may wait for anything. Threads start as they are needed, and a few stay.
//
// Waking a thread takes as long as a small kernel. So the thread that has read a job runs it, and
// the thread that must first wake takes over the polling. Thread-safe.
class Workers {
 public:
  // `read` handles what is ready in the epoll set, and returns whether there was anything. With
  // true, it first waits for that. It may be called on two threads at once.
  Workers(int epoll, std::function<bool(bool waits)> read);
  ~Workers() { Stop(); }

  absl::Status Start();
  // Waits for the jobs and the threads. Jobs that are posted later never run.
  void Stop();
  // Has `job` run. Never waits. If no thread can start, the job runs when another has ended.
  void Post(std::function<void()> job);
  // Keeps the polling thread awake for a moment, or until the next job, since one call often
  // follows another. It does not if this thread is on `callers_cpu`, which the caller needs.
  void ExpectCall(int callers_cpu);

 private:
  using Clock = std::chrono::steady_clock;

  // Returns 0, or an errno.
  int StartThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<pthread_t> Run();  // Returns the thread that ended before, to be joined.
  // Reads without sleeping, until a job comes or a moment has passed.
  void Spin();

  const int epoll_;
  const std::function<bool(bool)> read_;
  const Fd stop_;                          // in the epoll set, with the key 0
  std::atomic<bool> is_spinning_ = false;  // A thread in Spin() is free for the next job.
  std::atomic<Clock::time_point> awake_until_ = {};
  std::atomic<Clock::time_point> last_call_ = {};

  Mutex mutex_;
  CondVar thread_ended_;
  // Each job has claimed one thread, so more threads are awake and free than there are jobs.
  std::deque<std::function<void()>> jobs_ ABSL_GUARDED_BY(mutex_);
  std::vector<CondVar*> asleep_ ABSL_GUARDED_BY(mutex_);  // The last has the warmest caches.
  int threads_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<pthread_t> last_ended_ ABSL_GUARDED_BY(mutex_);
  bool is_polled_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point last_job_ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_WORKERS_H_
