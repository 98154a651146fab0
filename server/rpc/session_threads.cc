#include "server/rpc/session_threads.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "common/util/status.h"

namespace bufsrv::server {
namespace {

constexpr int kMostJobs = 4;
// After a job that came within this of the last one's end, a thread stays awake as long for the
// next. It covers a switch of the GPU to the caller, and a small kernel there.
constexpr std::chrono::microseconds kLinger(500);

}  // namespace

SessionThreads::SessionThreads(int fd, std::function<void()> read)
    : fd_(fd), read_(std::move(read)), stop_(eventfd(0, EFD_CLOEXEC)) {}

SessionThreads::~SessionThreads() {
  {
    MutexLock lock(&mutex_);
    is_stopping_ = true;
    for (CondVar* sleeper : std::exchange(asleep_, {})) sleeper->Signal();
  }
  eventfd_write(stop_.get(), 1);
  for (std::thread& thread : threads_) thread.join();
}

absl::Status SessionThreads::Start() {
  if (!stop_.valid()) return SystemError(errno, "eventfd");
  while (threads_.size() < kMostJobs + 1) threads_.emplace_back([this] { Run(); });
  return absl::OkStatus();
}

bool SessionThreads::TryPost(std::function<void()> job) {
  MutexLock lock(&mutex_);
  if (asleep_.empty()) return false;
  jobs_.push_back(std::move(job));
  ++posted_;
  asleep_.back()->Signal();
  asleep_.pop_back();
  return true;
}

void SessionThreads::Run() {
  CondVar wake;
  MutexLock lock(&mutex_);
  while (!jobs_.empty() || !is_stopping_) {
    if (!jobs_.empty()) {
      std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      const bool came_soon = Clock::now() - last_job_ended_ < kLinger;
      mutex_.Unlock();
      std::exchange(job, nullptr)();
      mutex_.Lock();
      last_job_ended_ = Clock::now();
      if (!came_soon || !jobs_.empty()) continue;
      mutex_.Unlock();
      Linger();
      mutex_.Lock();
    } else if (!is_watched_) {
      is_watched_ = true;
      mutex_.Unlock();
      Watch();
      mutex_.Lock();
      is_watched_ = false;
    } else {
      asleep_.push_back(&wake);
      while (std::ranges::find(asleep_, &wake) != asleep_.end()) wake.Wait(&mutex_);
    }
  }
}

void SessionThreads::Watch() const {
  std::array<pollfd, 2> fds = {{{fd_, POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
  if (poll(fds.data(), fds.size(), -1) > 0) read_();
}

void SessionThreads::Linger() {
  if (has_lingerer_.exchange(true)) return;
  const uint64_t posted = posted_;
  for (const auto end = Clock::now() + kLinger; posted_ == posted && Clock::now() < end;) {
    if (pollfd ready = {fd_, POLLIN, 0}; poll(&ready, 1, 0) > 0) {
      read_();
    } else {
      sched_yield();
    }
  }
  has_lingerer_ = false;
}

}  // namespace bufsrv::server
