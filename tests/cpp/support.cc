#include "tests/cpp/support.h"

#include <stdexcept>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/memory/cuda_driver.h"
#include "common/util/clock.h"

namespace bufsrv::test {

void Abandon(const absl::Status& status) { throw std::runtime_error(status.ToString()); }

bool HaveGpu() {
  const absl::Status status = gpu::CheckIndex(0);
  [&] {
    if (status.ok()) return;
    const char* required = std::getenv("BUFSRV_REQUIRE_GPU");
    if (required != nullptr && std::string(required) == "1") FAIL() << status;
    GTEST_SKIP() << "needs a GPU";
  }();
  return status.ok();
}

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = MonotonicNow() + absl::Seconds(10);
  while (!condition()) {
    if (MonotonicNow() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return true;
}

int Rounds(int usual) {
  const char* text = std::getenv("BUFSRV_TEST_EFFORT");
  double effort = 1;
  if (text == nullptr || !absl::SimpleAtod(text, &effort)) return usual;
  return std::max(1, static_cast<int>(usual * effort));
}

}  // namespace bufsrv::test
