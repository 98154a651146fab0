#ifndef BUFSRV_COMMON_UTIL_CLOCK_H_
#define BUFSRV_COMMON_UTIL_CLOCK_H_

#include <chrono>

#include "absl/time/time.h"

namespace bufsrv {

// Returns the time on the monotonic clock, which setting the time of day does not move. Every
// deadline, age and expiry is on this clock. Its epoch is arbitrary, so the result is not a date.
// Unlike absl::Now(), it takes no lock, and so is safe in a forked child.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_CLOCK_H_
