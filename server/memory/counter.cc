#include "server/memory/counter.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/util/status.h"

namespace bufsrv::server {
namespace {

// A ceiling is a multiple of this, and the descriptor's offset counts in this unit.
constexpr uint64_t kCeilingStep = 1 << 28;

}  // namespace

Counter::Counter(int file) : file_(file) {
  std::array<char, 18> digits = {};
  if (pread(file_, digits.data(), digits.size(), 0) > 0) {
    std::from_chars(digits.begin(), digits.end(), ceiling_);
  }
  ceiling_ = std::max(ceiling_, std::max<off_t>(lseek(file_, 0, SEEK_CUR), 0) * kCeilingStep);
  last_ = std::max<uint64_t>(ceiling_, absl::ToUnixMicros(absl::Now()));
}

absl::Status Counter::CheckFile(int file) {
  Counter counter(file);
  MutexLock lock(&counter.mutex_);
  return counter.RaiseCeiling();
}

uint64_t Counter::Next() {
  MutexLock lock(&mutex_);
  if (++last_ > ceiling_) RaiseCeiling().IgnoreError();
  return last_;
}

absl::Status Counter::RaiseCeiling() {
  const uint64_t steps = last_ / kCeilingStep + 2;
  ceiling_ = steps * kCeilingStep;
  lseek(file_, static_cast<off_t>(steps), SEEK_SET);
  const std::string line = absl::StrCat(ceiling_, "\n");
  const ssize_t written = pwrite(file_, line.data(), line.size(), 0);
  if (written == std::ssize(line)) return absl::OkStatus();
  return SystemError(written < 0 ? errno : EFBIG, "writing daemon.lock");
}

}  // namespace bufsrv::server
