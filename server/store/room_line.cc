#include "server/store/room_line.h"
#include "common/util/clock.h"

#include <algorithm>

namespace bufsrv::server {

RoomLine::~RoomLine() {
  {
    MutexLock lock(&mutex_);
    stopping_ = true;
    changed_.SignalAll();
  }
  for (auto& [gpu, line] : lines_) line.thread.join();
}

RoomLine::Place RoomLine::Join(Device device, Request request) {
  auto waiter = std::make_shared<const Waiter>(Waiter{std::move(request), MonotonicNow()});
  MutexLock lock(&mutex_);
  Line& line = lines_[device.index()];
  if (!line.thread.joinable()) line.thread = std::thread([this, &line] { Serve(line); });
  line.waiters.emplace(++changes_, std::move(waiter));
  ++waiting_;
  changed_.SignalAll();
  return {device.index(), changes_};
}

void RoomLine::Leave(const Place& place) {
  MutexLock lock(&mutex_);
  waiting_ -= static_cast<int64_t>(lines_.at(place.first).waiters.erase(place.second));
}

bool RoomLine::IsEmpty(Device device) {
  if (waiting_ == 0) return true;
  MutexLock lock(&mutex_);
  const auto found = lines_.find(device.index());
  return found == lines_.end() || found->second.waiters.empty();
}

void RoomLine::Nudge() {
  if (waiting_ == 0) return;
  MutexLock lock(&mutex_);
  ++changes_;
  changed_.SignalAll();
}

bool RoomLine::RunRound(Line& line) {
  constexpr absl::Duration kAlwaysRecent = absl::Seconds(2);
  bool is_closed = false;
  // A copy, so that one who comes meanwhile is tried only after the earlier ones have been again.
  for (const auto& [number, waiter] : std::map(line.waiters)) {
    const Request& request = waiter->request;
    const absl::Time now = MonotonicNow();
    const bool is_last_try = now >= request.deadline;
    if ((is_closed && !is_last_try) || !line.waiters.contains(number)) continue;
    mutex_.Unlock();
    // Before the attempt, since a hold that ends after that still counts.
    const absl::Duration recent = std::max(kAlwaysRecent, (now - waiter->joined) / 2);
    is_closed |= !is_last_try && request.waits_for_holds_since(now - recent);
    absl::StatusOr<EntryPtr> result = request.attempt();
    mutex_.Lock();
    if (absl::IsResourceExhausted(result.status()) && !is_last_try) continue;
    if (line.waiters.erase(number) > 0) {
      --waiting_;
      request.done(std::move(result));
    }
    return true;
  }
  return false;
}

void RoomLine::Serve(Line& line) {
  // Nothing tells us when another program frees memory.
  constexpr absl::Duration kLongestPause = absl::Milliseconds(20);
  MutexLock lock(&mutex_);
  while (!stopping_) {
    const uint64_t seen = changes_;
    if (RunRound(line) || changes_ != seen || stopping_) continue;
    changed_.WaitWithTimeout(&mutex_,
                             line.waiters.empty() ? absl::InfiniteDuration() : kLongestPause);
  }
}

}  // namespace bufsrv::server
