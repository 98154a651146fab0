#ifndef BUFSRV_SERVER_UTIL_CANCELLATION_H_
#define BUFSRV_SERVER_UTIL_CANCELLATION_H_

#include <functional>
#include <memory>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "common/util/mutex.h"

namespace bufsrv::server {

// Tells the code that serves a call that its caller has given up. Copies share one state.
// Thread-safe. Callbacks run with no lock of this class held.
class Cancellation {
 public:
  // Runs `callback` when the call is cancelled, or now if it already is.
  void OnCancel(std::function<void()> callback) const {
    {
      MutexLock lock(&state_->mutex);
      if (!state_->is_cancelled) return state_->callbacks.push_back(std::move(callback));
    }
    callback();
  }

  void Cancel() const {
    state_->mutex.Lock();
    state_->is_cancelled = true;
    const auto callbacks = std::exchange(state_->callbacks, {});
    state_->mutex.Unlock();
    for (const auto& callback : callbacks) callback();
  }

  bool is_cancelled() const {
    MutexLock lock(&state_->mutex);
    return state_->is_cancelled;
  }

 private:
  struct State {
    Mutex mutex;
    bool is_cancelled ABSL_GUARDED_BY(mutex) = false;
    absl::InlinedVector<std::function<void()>, 1> callbacks ABSL_GUARDED_BY(mutex);
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_UTIL_CANCELLATION_H_
