// The project's one kind of lock: the standard library's, with Clang's thread-safety annotations.
//
// It is not absl::Mutex, because distributions build that with its deadlock detector on, which
// takes a global lock each time, and without ThreadSanitizer, which then cannot see it.
#ifndef BUFSRV_COMMON_UTIL_MUTEX_H_
#define BUFSRV_COMMON_UTIL_MUTEX_H_

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "common/util/clock.h"

namespace bufsrv {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  friend class CondVar;

  std::mutex mutex_;
};

// Holds a Mutex until the end of the scope.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex* mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_->Lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_->Unlock(); }

 private:
  Mutex* const mutex_;
};

// A wait lets go of the caller's mutex meanwhile. It may return early, so callers look again.
class CondVar {
 public:
  void Wait(Mutex* mutex) { WaitWithTimeout(mutex, absl::InfiniteDuration()); }
  void WaitWithDeadline(Mutex* mutex, absl::Time deadline) {
    WaitWithTimeout(mutex, deadline - MonotonicNow());
  }
  void WaitWithTimeout(Mutex* mutex, absl::Duration timeout) {
    // The standard library's clock would overflow on an infinite one.
    const absl::Duration bounded = std::clamp(timeout, absl::ZeroDuration(), absl::Hours(24));
    std::unique_lock lock(mutex->mutex_, std::adopt_lock);
    changed_.wait_for(lock, absl::ToChronoNanoseconds(bounded));
    lock.release();  // NOLINT(bugprone-unused-return-value): the caller has it again
  }

  void Signal() { changed_.notify_one(); }
  void SignalAll() { changed_.notify_all(); }

 private:
  std::condition_variable changed_;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_MUTEX_H_
