// The one loop in which the library waits: for the daemon, for the GPU, and on a channel.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_WAIT_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_WAIT_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "absl/status/statusor.h"
#include "common/util/clock.h"
#include "common/util/status.h"

namespace bufsrv::internal {

// The longest that a wait goes without looking for an Interruption.
inline constexpr std::chrono::nanoseconds kWaitSlice = std::chrono::milliseconds(50);

// The reasons for a wait to end early: Ctrl-C, and perhaps the closing of an object. It also
// carries the call's deadline, which only waits for the daemon heed: see Connection::Await().
class Interruption {
 public:
  Interruption() = default;
  // `object` is what the flag closes, such as "client".
  Interruption(const std::atomic<bool>& closed, const char* object)
      : closed_(&closed), object_(object) {}

  // InvalidArgument if the object is closed, and Cancelled after Ctrl-C.
  absl::Status Check() const;

  // A copy whose deadline is `timeout` from now.
  Interruption Within(absl::Duration timeout) const;
  // The same for a caller's timeout. One of 0 is the default, so it sets no deadline: it means not
  // to wait for a name or for memory, and must not make a busy daemon fail the call.
  Interruption ForCall(absl::Duration timeout) const {
    return timeout > absl::ZeroDuration() ? Within(timeout) : *this;
  }
  // A copy for a request whose work may take long, as the start of a GPU does.
  Interruption ForSlowWork() const;
  // Within(), for a timeout that bounds slow work too.
  Interruption StrictlyWithin(absl::Duration timeout) const;
  // Infinite if there is no deadline, and negative once it has passed.
  absl::Duration time_left() const { return deadline_ - MonotonicNow(); }
  // How long past the deadline the daemon's answer is awaited.
  absl::Duration grace() const { return grace_; }

 private:
  static constexpr absl::Duration kStrictGrace = absl::Milliseconds(20);

  absl::Time deadline_ = absl::InfiniteFuture();
  absl::Duration grace_ = absl::Milliseconds(700);
  const std::atomic<bool>* closed_ = nullptr;
  const char* object_ = "";
};

// What WaitUntil() tells a pause.
struct WaitState {
  std::chrono::nanoseconds waited;
  std::chrono::nanoseconds longest;  // The pause must return within this.
};

// A pause for something that wakes nobody. It spins at first, and then sleeps for a sixteenth of
// the time so far, which adds about that share to the wait.
struct Backoff {
  void operator()(const WaitState& state) const;
  std::chrono::nanoseconds NapAfter(std::chrono::nanoseconds waited) const {
    return std::clamp(waited / 16, shortest, longest);
  }

  std::chrono::nanoseconds spin = {};
  std::chrono::nanoseconds shortest = {};
  std::chrono::nanoseconds longest = {};
};

// The naps of a library thread that polls the GPU for nobody in particular. Each is a quarter
// longer than the last, from 50 us to 5 ms.
class GrowingNap {
 public:
  absl::Duration Next() { return std::exchange(next_, std::min(next_ * 1.25, kLongest)); }

 private:
  static constexpr absl::Duration kLongest = absl::Milliseconds(5);

  absl::Duration next_ = absl::Microseconds(50);
};

// Calls `look` until it gives true, and `pause` between two looks. Returns false if `timeout` runs
// out first; with 0 it looks once. Fails if a look does, or if it is interrupted.
//
// `look` gives a bool or an absl::StatusOr<bool>, and `pause` takes a WaitState.
template <typename Look, typename Pause>
absl::StatusOr<bool> WaitUntil(Look look, Pause pause, const Interruption& interruption,
                               absl::Duration timeout = absl::InfiniteDuration()) {
  using std::chrono::nanoseconds;
  using std::chrono::steady_clock;
  absl::StatusOr<bool> done = look();
  if (done.value_or(true) || timeout <= absl::ZeroDuration()) return done;
  const nanoseconds limit = absl::ToChronoNanoseconds(timeout);
  const steady_clock::time_point start = steady_clock::now();
  nanoseconds next_check = kWaitSlice;
  for (nanoseconds waited = {}; !done.value_or(true) && waited < limit; done = look()) {
    pause(WaitState{waited, std::min(limit, next_check) - waited});
    waited = steady_clock::now() - start;
    if (waited >= next_check) {
      RETURN_IF_ERROR(interruption.Check());
      next_check = waited + kWaitSlice;
    }
  }
  return done;
}

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_WAIT_H_
