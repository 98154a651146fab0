// A notice tells a channel's readers that a frame is being filled, so that they wake meanwhile and
// not after it. It is only a hint: a peer may ignore it, and no frame depends on it.
#ifndef BUFSRV_COMMON_RING_NOTICE_H_
#define BUFSRV_COMMON_RING_NOTICE_H_

#include <chrono>
#include <cstdint>
#include <utility>

#include "common/ring/word.h"

namespace bufsrv::ring {

// It lies in shared memory, and starts as zero bytes.
class Notice {
 public:
  using Clock = std::chrono::steady_clock;
  // How long a notice stands, whatever becomes of its writer.
  static constexpr Clock::duration kLifetime = std::chrono::milliseconds(1);

  // Writers give none until a reader has asked. That lasts as long as the channel.
  void Ask() { asked_.Store(1); }
  bool IsAsked() const { return asked_.Load() != 0; }

  // The writer then rings the readers' bell.
  void Give(Clock::time_point now) { given_at_.Store(Ticks(now)); }
  void Withdraw() { given_at_.Store(0); }

  enum State : uint8_t { kNone, kStands, kLapsed };
  State state() const {
    const uint64_t given_at = given_at_.Load();  // before the clock, or it might lie ahead
    if (given_at == 0) return kNone;
    const uint64_t age = Ticks(Clock::now()) - given_at;
    return std::cmp_less(age, kLifetime.count()) ? kStands : kLapsed;
  }

 private:
  static uint64_t Ticks(Clock::time_point time) { return time.time_since_epoch().count(); }

  Word asked_;
  Word given_at_;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_NOTICE_H_
