#ifndef BUFSRV_SERVER_UTIL_TIMER_H_
#define BUFSRV_SERVER_UTIL_TIMER_H_

#include <functional>
#include <map>
#include <thread>

#include "common/util/mutex.h"

namespace bufsrv::server {

// Runs callbacks at given times, on one thread and with no lock held. A callback must not block.
// Destruction drops the callbacks that are not yet due. Thread-safe.
class Timer {
 public:
  using Id = std::pair<absl::Time, uint64_t>;

  Timer() : thread_([this] { Run(); }) {}
  ~Timer();

  Id After(absl::Duration delay, std::function<void()> callback);
  // Drops the callback, unless it has started.
  void Cancel(const Id& id);

 private:
  void Run();

  Mutex mutex_;
  CondVar changed_;
  std::map<Id, std::function<void()>> callbacks_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_UTIL_TIMER_H_
