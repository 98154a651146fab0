#include "client/cpp/runtime/bell_pause.h"

#include <sched.h>

#include <algorithm>

#include "client/cpp/runtime/fence.h"

namespace bufsrv::internal {

std::chrono::nanoseconds BellPause::NextSpin() const {
  // A peer that uses the GPU takes longer over its turn, and a sleeper in a virtual machine can
  // take longer to wake than that peer's kernel takes to end. So after a wait that soon found GPU
  // work pending, the next one spins for this long.
  constexpr std::chrono::nanoseconds kSpinForGpuPeer = std::chrono::microseconds(500);
  if (was_pending_ && pending_since_ < kSpinForGpuPeer) return kSpinForGpuPeer;
  return waited_ < kLongSpin ? kLongSpin : kBriefSpin;
}

void BellPause::Pause(const WaitState& state, bool pending) {
  waited_ = state.waited;
  if (!std::exchange(was_pending_, pending)) pending_since_ = state.waited;
  const std::chrono::nanoseconds pending_for = state.waited - pending_since_;
  if (state.waited < kBriefSpin) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  } else if (pending ? pending_for < kGpuBackoff.spin : state.waited < spin_) {
    sched_yield();
  } else if (heard_ == 0) {
    heard_ = bell_.Listen();  // One more look must come before the sleep.
  } else {
    const std::chrono::nanoseconds nap =
        pending ? kGpuBackoff.NapAfter(pending_for) : state.longest;
    const auto start = std::chrono::steady_clock::now();
    bell_.Sleep(std::exchange(heard_, 0), std::min(nap, state.longest));
    waited_ += std::chrono::steady_clock::now() - start;
  }
}

}  // namespace bufsrv::internal
