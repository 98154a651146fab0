#include "client/cpp/channel/vigil.h"

#include <algorithm>

namespace bufsrv::internal {

void Vigil::CountFrame(bool is_pinned) {
  if (!has_asked_) {
    if (is_pinned && !has_asked_.exchange(true)) notice_.Ask();
    return;
  }
  ReviewLastYield();
  if (frames_to_ignore_ > 0) {
    --frames_to_ignore_;
  } else {
    last_ignored_ = std::max(last_ignored_ * 7 / 8, 1);
  }
}

Vigil::Clock::duration Vigil::LongestSleep() {
  if (!has_asked_) return Clock::duration::max();
  ReviewLastYield();
  const std::optional<Clock::duration> left = notice_.TimeLeft();
  if (frames_to_ignore_ > 0 || !left || *left < -ring::Notice::kMargin) {
    return Clock::duration::max();
  }
  if (*left > ring::Notice::kMargin) return *left - ring::Notice::kMargin;
  yielded_at_ = Clock::now();
  return Clock::duration::zero();
}

void Vigil::ReviewLastYield() {
  constexpr std::chrono::microseconds kLongestYield(100);  // if no other thread wants the core
  constexpr int kMostIgnored = 1024;
  const Clock::time_point start = yielded_at_.exchange({});
  if (start == Clock::time_point()) return;
  const std::optional<Clock::duration> left = notice_.TimeLeft();
  if (Clock::now() - start > kLongestYield || (left && *left < -ring::Notice::kMargin)) {
    frames_to_ignore_ = last_ignored_ = std::min(4 * last_ignored_, kMostIgnored);
  }
}

}  // namespace bufsrv::internal
