#include "client/cpp/channel/vigil.h"

#include <sched.h>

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
  } else if (const int last = last_ignored_; last > 1) {
    last_ignored_ = last - 1;
  }
}

bool Vigil::StayAwake() {
  if (!has_asked_) return false;
  ReviewLastYield();
  if (frames_to_ignore_ > 0 || notice_.state() != ring::Notice::kStands) return false;
  yielded_at_ = Clock::now();
  sched_yield();
  return true;
}

void Vigil::ReviewLastYield() {
  constexpr std::chrono::microseconds kLongestYield(100);  // if no other thread wants the core
  constexpr int kMostIgnored = 1024;
  const Clock::time_point start = yielded_at_.exchange({});
  if (start == Clock::time_point()) return;
  if (Clock::now() - start > kLongestYield || notice_.state() == ring::Notice::kLapsed) {
    frames_to_ignore_ = last_ignored_ = std::min(4 * last_ignored_, kMostIgnored);
  }
}

}  // namespace bufsrv::internal
