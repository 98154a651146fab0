#ifndef BUFSRV_CLIENT_PYTHON_SRC_WAKE_QUEUE_H_
#define BUFSRV_CLIENT_PYTHON_SRC_WAKE_QUEUE_H_

#include <sys/eventfd.h>

#include <cerrno>

#include "client/cpp/binding.h"
#include "client/python/src/boundary.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"

namespace bufsrv::python {

// Carries wake-ups from the library's threads to an event loop. Each of the loop's waits has a key,
// and the descriptor is readable while any key is queued. Thread-safe.
class WakeQueue {
 public:
  WakeQueue() {
    if (!state_->event.valid()) Raise(SystemError(errno, "making a descriptor"));
  }

  int descriptor() const { return state_->event.get(); }

  // Returns a function that queues `key`. It may outlive this object.
  binding::Notify NotifierFor(uint64_t key) const {
    return [state = state_, key] {
      state->mutex.Lock();
      state->keys.push_back(key);
      const bool is_first = state->keys.size() == 1;
      state->mutex.Unlock();
      if (is_first) eventfd_write(state->event.get(), 1);
    };
  }

  std::vector<uint64_t> TakeKeys() {
    eventfd_t count = 0;
    eventfd_read(state_->event.get(), &count);
    MutexLock lock(&state_->mutex);
    return std::exchange(state_->keys, {});
  }

 private:
  struct State {
    const Fd event{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    Mutex mutex;
    std::vector<uint64_t> keys ABSL_GUARDED_BY(mutex);
  };

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_WAKE_QUEUE_H_
