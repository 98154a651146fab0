// How a thread waits for another process that rings a bell.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_BELL_PAUSE_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_BELL_PAUSE_H_

#include <chrono>

#include "client/cpp/runtime/wait.h"
#include "common/ring/word.h"

namespace bufsrv::internal {

// The pause between two looks at shared memory, for WaitUntil(). It spins, and then sleeps on the
// bell. A GPU rings no bell, so while something is pending it polls, as Fence::Wait() does.
class BellPause {
 public:
  // A sleeper wakes in about 10 us, so a wait spins first: briefly, or for longer if the last wait
  // was that short. After the brief spin it yields, in case the peer needs this core.
  static constexpr std::chrono::nanoseconds kBriefSpin = std::chrono::microseconds(10);
  static constexpr std::chrono::nanoseconds kLongSpin = std::chrono::microseconds(200);

  BellPause(ring::Bell& bell, std::chrono::nanoseconds spin) : bell_(bell), spin_(spin) {}

  std::chrono::nanoseconds waited() const { return waited_; }
  // How long the next wait should spin, once this one is over.
  std::chrono::nanoseconds NextSpin() const;
  void Pause(const WaitState& state, bool pending = false);

 private:
  ring::Bell& bell_;
  const std::chrono::nanoseconds spin_;
  std::chrono::nanoseconds waited_ = {};  // until the end of the last pause
  std::chrono::nanoseconds pending_since_ = {};
  bool was_pending_ = false;
  uint32_t heard_ = 0;  // what Listen() has returned, which is never 0
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_BELL_PAUSE_H_
