#include "client/cpp/session/replies.h"

#include <vector>

namespace bufsrv::internal {

void Replies::Expect(uint64_t request, std::function<void()> notify) {
  MutexLock lock(&mutex_);
  if (is_closed_ && notify) notify();
  expected_[request] = {std::move(notify)};
}

bool Replies::Wait(uint64_t request, absl::Duration timeout) {
  MutexLock lock(&mutex_);
  if (!IsOver(request) && timeout > absl::ZeroDuration()) came_.WaitWithTimeout(&mutex_, timeout);
  return IsOver(request);
}

std::optional<Reply> Replies::Take(uint64_t request) {
  MutexLock lock(&mutex_);
  return std::move(expected_.extract(request).mapped().reply);
}

void Replies::Abandon(uint64_t request, std::shared_ptr<void> kept) {
  MutexLock lock(&mutex_);
  abandoned_[request] = std::move(kept);
}

void Replies::DropAbandoned() {
  std::vector<std::shared_ptr<void>> dropped;  // after the lock
  MutexLock lock(&mutex_);
  for (auto next = abandoned_.begin(); next != abandoned_.end();) {
    const auto current = next++;
    if (!IsOver(current->first)) continue;
    expected_.erase(current->first);
    dropped.push_back(std::move(abandoned_.extract(current).mapped()));
  }
}

bool Replies::Deliver(Reply reply) {
  MutexLock lock(&mutex_);
  const auto found = expected_.find(reply.message.request_id());
  if (found == expected_.end()) return false;
  found->second.reply = std::move(reply);
  if (found->second.notify) found->second.notify();
  came_.SignalAll();
  return abandoned_.contains(found->first);
}

void Replies::Close() {
  MutexLock lock(&mutex_);
  is_closed_ = true;
  came_.SignalAll();
}

void Replies::NotifyAll() {
  MutexLock lock(&mutex_);
  for (const auto& [request, expected] : expected_) {
    if (expected.notify) expected.notify();
  }
}

}  // namespace bufsrv::internal
