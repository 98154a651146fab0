#include "client/cpp/buffer/progress.h"

#include <unistd.h>

#include <cstdio>

#include "absl/strings/str_format.h"
#include "common/util/clock.h"
#include "common/util/fork.h"
#include "common/util/text.h"

namespace bufsrv::internal {

Progress::Progress(const std::string& name, int64_t total_bytes)
    : name_(Quote(name)),
      total_bytes_(total_bytes),
      visible_(total_bytes >= 64 << 20 && isatty(STDERR_FILENO) != 0),
      start_(MonotonicNow()) {
  Show(0);
}

Progress::~Progress() {
  if (visible_) std::fputs("\r\033[K", stderr);
}

void Progress::Show(int64_t done_bytes) const {
  if (!visible_) return;
  const double seconds = absl::ToDoubleSeconds(MonotonicNow() - start_) + 1e-3;
  // With wrapping off, so that a long name stays on the one line.
  absl::FPrintF(stderr, "\r\033[?7lLoading %3d%% of %s, %s/s: %s\033[K\033[?7h",
                done_bytes * 100 / total_bytes_, FormatBytes(total_bytes_),
                FormatBytes(static_cast<int64_t>(static_cast<double>(done_bytes) / seconds)),
                name_);
}

}  // namespace bufsrv::internal
