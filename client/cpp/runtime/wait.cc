#include "client/cpp/runtime/wait.h"

#include "absl/time/clock.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {

absl::Status Interruption::Check() const {
  if (closed_ != nullptr && *closed_) return Invalid("the ", object_, " is closed");
  return hooks().interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

void Backoff::operator()(const WaitState& state) const {
  if (state.waited < spin) return;
  absl::SleepFor(absl::FromChrono(std::min(NapAfter(state.waited), state.longest)));
}

}  // namespace bufsrv::internal
