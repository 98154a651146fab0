#include "common/ring/word.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace bufsrv::ring {

void Bell::Sleep(uint32_t heard, std::chrono::nanoseconds limit) {
  constexpr int64_t kSecond = 1'000'000'000;
  const timespec time = {limit.count() / kSecond, limit.count() % kSecond};
  syscall(SYS_futex, &state_, FUTEX_WAIT, heard, &time);
}

void Bell::Wake() { syscall(SYS_futex, &state_, FUTEX_WAKE, INT_MAX); }

}  // namespace bufsrv::ring
