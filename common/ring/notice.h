// A notice tells a channel's readers when the frame that is being filled should come, so that they
// are awake by then. It is only a hint: a peer may ignore it, and no frame depends on it.
#ifndef BUFSRV_COMMON_RING_NOTICE_H_
#define BUFSRV_COMMON_RING_NOTICE_H_

#include <chrono>
#include <cstdint>
#include <optional>

#include "common/ring/word.h"

namespace bufsrv::ring {

// It lies in shared memory, and starts as zero bytes.
class Notice {
 public:
  using Clock = std::chrono::steady_clock;
  // Readers are awake from this long before the frame is due until this long after, at most.
  static constexpr Clock::duration kMargin = std::chrono::microseconds(500);

  // Writers give none until a reader has asked. That lasts as long as the channel.
  void Ask() { asked_.Store(1); }
  bool IsAsked() const { return asked_.Load() != 0; }

  // The writer then rings the readers' bell.
  void Give(Clock::time_point due) { due_.Store(Ticks(due)); }
  void Withdraw() { due_.Store(0); }

  // Negative if the frame is late, and nothing if there is no notice.
  std::optional<Clock::duration> TimeLeft() const {
    const uint64_t due = due_.Load();
    if (due == 0) return std::nullopt;
    return Clock::duration(static_cast<int64_t>(due - Ticks(Clock::now())));
  }

 private:
  static uint64_t Ticks(Clock::time_point time) { return time.time_since_epoch().count(); }

  Word asked_;
  Word due_;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_NOTICE_H_
