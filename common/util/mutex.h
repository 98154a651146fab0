// For the locks that every frame takes. Distributions build absl::Mutex with its deadlock detector
// on, which takes a global lock each time, and a library must not turn that off for the program.
#ifndef BUFSRV_COMMON_UTIL_MUTEX_H_
#define BUFSRV_COMMON_UTIL_MUTEX_H_

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace bufsrv::internal {

class ABSL_LOCKABLE LightMutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE LightLock {
 public:
  explicit LightLock(LightMutex* mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_->Lock();
  }
  LightLock(const LightLock&) = delete;
  LightLock& operator=(const LightLock&) = delete;
  ~LightLock() ABSL_UNLOCK_FUNCTION() { mutex_->Unlock(); }

 private:
  LightMutex* const mutex_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_COMMON_UTIL_MUTEX_H_
