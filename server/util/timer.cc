#include "server/util/timer.h"

namespace bufsrv::server {

Timer::~Timer() {
  {
    MutexLock lock(&mutex_);
    is_stopping_ = true;
    changed_.Signal();
  }
  thread_.join();
}

Timer::Id Timer::After(absl::Duration delay, std::function<void()> callback) {
  MutexLock lock(&mutex_);
  const auto added =
      callbacks_.emplace(Id(MonotonicNow() + delay, ++last_number_), std::move(callback)).first;
  if (added == callbacks_.begin()) changed_.Signal();
  return added->first;
}

void Timer::Cancel(const Id& id) {
  MutexLock lock(&mutex_);
  callbacks_.erase(id);
}

void Timer::Run() {
  MutexLock lock(&mutex_);
  while (!is_stopping_) {
    const absl::Time due =
        callbacks_.empty() ? absl::InfiniteFuture() : callbacks_.begin()->first.first;
    if (MonotonicNow() < due) {
      changed_.WaitWithDeadline(&mutex_, due);
      continue;
    }
    auto next = callbacks_.extract(callbacks_.begin());
    mutex_.Unlock();
    next.mapped()();
    next = {};
    mutex_.Lock();
  }
}

}  // namespace bufsrv::server
