#include "common/ring/word.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <ctime>

#include "absl/time/time.h"

namespace bufsrv::ring {

void Bell::Sleep(uint32_t heard, std::chrono::nanoseconds limit) {
  constexpr int64_t kSecond = 1'000'000'000;
  const timespec time = {limit.count() / kSecond, limit.count() % kSecond};
  syscall(SYS_futex, &state_, FUTEX_WAIT, heard, &time);
}

void Bell::SleepOnAny(std::span<const std::pair<Bell*, uint32_t>> heard,
                      std::chrono::nanoseconds limit) {
  // futex_waitv(), which older systems' headers lack.
  constexpr int kSystemCall = 449;
  constexpr uint32_t kOf32Bits = 2;
  struct Waiter {
    uint64_t value;
    uint64_t address;
    uint32_t flags;
    uint32_t reserved;
  };
  std::array<Waiter, kMostBells> waiters;
  std::ranges::transform(heard, waiters.begin(), [](const auto& each) {
    return Waiter{each.second, reinterpret_cast<uintptr_t>(&each.first->state_), kOf32Bits, 0};
  });
  const timespec until = absl::ToTimespec(
      absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch() + limit));
  if (syscall(kSystemCall, waiters.data(), heard.size(), 0, &until, CLOCK_MONOTONIC) >= 0 ||
      errno == EAGAIN || errno == ETIMEDOUT || errno == EINTR) {
    return;
  }
  constexpr std::chrono::nanoseconds kPoll = std::chrono::milliseconds(1);
  heard.back().first->Sleep(heard.back().second, std::min(limit, kPoll));
}

void Bell::Wake() { syscall(SYS_futex, &state_, FUTEX_WAKE, INT_MAX); }

}  // namespace bufsrv::ring
