#include "client/cpp/session/replies.h"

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

std::vector<std::shared_ptr<void>> Replies::TakeAbandoned() {
  std::vector<std::shared_ptr<void>> taken;
  MutexLock lock(&mutex_);
  for (auto next = abandoned_.begin(); next != abandoned_.end();) {
    const auto current = next++;
    if (!IsOver(current->first)) continue;
    expected_.erase(current->first);
    taken.push_back(std::move(abandoned_.extract(current).mapped()));
  }
  return taken;
}

bool Replies::has_abandoned() {
  MutexLock lock(&mutex_);
  return !abandoned_.empty();
}

void Replies::Deliver(Reply reply) {
  MutexLock lock(&mutex_);
  const auto found = expected_.find(reply.message.request_id());
  if (found == expected_.end()) return;
  found->second.reply = std::move(reply);
  if (found->second.notify) found->second.notify();
  came_.SignalAll();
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
