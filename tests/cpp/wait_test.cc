#include "client/cpp/runtime/wait.h"

#include <thread>

#include "absl/time/clock.h"
#include "common/util/clock.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using internal::Interruption;
using internal::WaitState;
using internal::WaitUntil;

void SleepForAsLongAsAllowed(const WaitState& state) {
  EXPECT_GT(state.longest.count(), 0);
  EXPECT_LE(state.longest, internal::kWaitSlice);
  std::this_thread::sleep_for(state.longest);
}

TEST(WaitTest, WithNoTimeItLooksOnce) {
  int looks = 0;
  const auto pause = [](const WaitState&) { ADD_FAILURE(); };
  EXPECT_FALSE(Must(WaitUntil([&] { return ++looks > 1; }, pause, {}, absl::ZeroDuration())));
  EXPECT_EQ(looks, 1);
}

TEST(WaitTest, ItsLastLookComesAfterTheTimeout) {
  constexpr absl::Duration kTimeout = absl::Milliseconds(70);
  const absl::Time end = MonotonicNow() + kTimeout - absl::Milliseconds(1);
  EXPECT_TRUE(Must(
      WaitUntil([&] { return MonotonicNow() >= end; }, SleepForAsLongAsAllowed, {}, kTimeout)));
  EXPECT_FALSE(Must(WaitUntil([] { return false; }, SleepForAsLongAsAllowed, {}, kTimeout)));
}

TEST(WaitTest, AFailedLookOrAnInterruptionEndsIt) {
  int looks = 0;
  const auto look = [&]() -> absl::StatusOr<bool> {
    if (++looks < 2) return false;
    return absl::NotFoundError("gone");
  };
  EXPECT_THAT(WaitUntil(look, internal::Backoff(), {}), Fails(absl::StatusCode::kNotFound, "gone"));
  const std::atomic<bool> closed = true;
  EXPECT_THAT(
      WaitUntil([] { return false; }, SleepForAsLongAsAllowed, Interruption(closed, "thing")),
      Fails(absl::StatusCode::kInvalidArgument, "the thing is closed"));
}

}  // namespace
}  // namespace bufsrv::test
