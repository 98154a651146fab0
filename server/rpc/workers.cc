#include "server/rpc/workers.h"

#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

#include "common/util/status.h"

namespace bufsrv::server {
namespace {

constexpr size_t kMostAsleep = 8;
// After a job or a call that came within this of the last one, a thread stays awake as long for the
// next. It covers a switch of the GPU and a small kernel, or a reference's way through a queue.
constexpr std::chrono::microseconds kSpin(500);
// How long the polling thread stays awake after any other call. It covers the copy of a small
// `put`.
constexpr std::chrono::microseconds kBriefSpin(150);

}  // namespace

Workers::Workers(int epoll, std::function<bool(bool)> read)
    : epoll_(epoll), read_(std::move(read)), stop_(eventfd(0, EFD_CLOEXEC)) {}

absl::Status Workers::Start() {
  epoll_event event = {.events = EPOLLIN, .data = {}};
  if (epoll_ctl(epoll_, EPOLL_CTL_ADD, stop_.get(), &event) != 0) {
    return SystemError(errno, "epoll");
  }
  MutexLock lock(&mutex_);
  const int error = StartThread();
  return error == 0 ? absl::OkStatus() : SystemError(error, "starting a thread");
}

void Workers::Stop() {
  MutexLock lock(&mutex_);
  is_stopping_ = true;
  for (CondVar* sleeper : std::exchange(asleep_, {})) sleeper->Signal();
  eventfd_write(stop_.get(), 1);
  while (threads_ > 0) thread_ended_.Wait(&mutex_);
  if (const auto last = std::exchange(last_ended_, {})) pthread_join(*last, nullptr);
}

int Workers::StartThread() {
  const auto run = [](void* self) -> void* {
    if (const auto before = static_cast<Workers*>(self)->Run()) pthread_join(*before, nullptr);
    return nullptr;
  };
  pthread_t thread = {};
  if (const int error = pthread_create(&thread, nullptr, run, this); error != 0) return error;
  ++threads_;
  return 0;
}

void Workers::ExpectCall(int callers_cpu) {
  const Clock::time_point now = Clock::now();
  const auto spin = now - last_call_.exchange(now) < kSpin ? kSpin : kBriefSpin;
  awake_until_ = callers_cpu != sched_getcpu() ? now + spin : Clock::time_point();
}

void Workers::Post(std::function<void()> job) {
  awake_until_ = Clock::time_point();
  MutexLock lock(&mutex_);
  if (is_stopping_) return;
  jobs_.push_back(std::move(job));
  if (is_spinning_.exchange(false)) return;
  if (asleep_.empty()) return void(StartThread());
  asleep_.back()->Signal();
  asleep_.pop_back();
}

std::optional<pthread_t> Workers::Run() {
  CondVar wake;
  MutexLock lock(&mutex_);
  while (!jobs_.empty() || !is_stopping_) {
    if (!jobs_.empty()) {
      std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      const bool came_soon = Clock::now() - last_job_ended_ < kSpin;
      mutex_.Unlock();
      std::exchange(job, nullptr)();
      mutex_.Lock();
      last_job_ended_ = Clock::now();
      if (!came_soon || !jobs_.empty() || is_spinning_.exchange(true)) continue;
      mutex_.Unlock();
      Spin();
      mutex_.Lock();
    } else if (!is_polled_) {
      is_polled_ = true;
      mutex_.Unlock();
      // It does not yield: a thread that has yielded is not woken by a message.
      read_(is_spinning_ || Clock::now() >= awake_until_.load());
      mutex_.Lock();
      is_polled_ = false;
    } else if (asleep_.size() == kMostAsleep) {
      break;
    } else {
      asleep_.push_back(&wake);
      while (std::ranges::find(asleep_, &wake) != asleep_.end()) wake.Wait(&mutex_);
    }
  }
  --threads_;
  thread_ended_.Signal();
  return std::exchange(last_ended_, pthread_self());
}

void Workers::Spin() {
  for (const auto end = Clock::now() + kSpin; is_spinning_ && Clock::now() < end;) {
    if (!read_(false)) sched_yield();
  }
  is_spinning_ = false;
}

}  // namespace bufsrv::server
