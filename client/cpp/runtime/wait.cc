#include "client/cpp/runtime/wait.h"

#include "absl/time/clock.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {

absl::Status Interruption::Check() const {
  if (closed_ != nullptr && *closed_) return Invalid("the ", object_, " is closed");
  return hooks().interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

Interruption Interruption::Within(absl::Duration timeout) const {
  Interruption copy = *this;
  copy.deadline_ = MonotonicNow() + std::max(timeout, absl::ZeroDuration());
  return copy;
}

Interruption Interruption::ForSlowWork() const {
  Interruption copy = *this;
  if (grace_ != kStrictGrace) copy.grace_ = absl::InfiniteDuration();
  return copy;
}

Interruption Interruption::StrictlyWithin(absl::Duration timeout) const {
  Interruption copy = Within(timeout);
  copy.grace_ = kStrictGrace;
  return copy;
}

void Backoff::operator()(const WaitState& state) const {
  if (state.waited < spin) return;
  absl::SleepFor(absl::FromChrono(std::min(NapAfter(state.waited), state.longest)));
}

}  // namespace bufsrv::internal
