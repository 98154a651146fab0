#include "server/memory/counter.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace bufsrv::server {

Counter::Counter(int file) : file_(file) {
  std::array<char, 18> digits = {};
  if (pread(file_, digits.data(), digits.size(), 0) > 0) {
    std::from_chars(digits.begin(), digits.end(), recorded_);
  }
  last_ = std::max<uint64_t>(recorded_, absl::ToUnixMicros(absl::Now()));
}

uint64_t Counter::Next() {
  MutexLock lock(&mutex_);
  if (++last_ > recorded_) {
    constexpr uint64_t kNumbersPerWrite = 1 << 20;
    const std::string line = absl::StrCat(last_ + kNumbersPerWrite, "\n");
    if (file_ < 0 || pwrite(file_, line.data(), line.size(), 0) > 0) {
      recorded_ = last_ + kNumbersPerWrite;
    }
  }
  return last_;
}

}  // namespace bufsrv::server
