// Fences that name no stream, on simulated drivers that lack cuCtxRecordEvent.
#include <future>
#include <random>

#include "absl/time/clock.h"
#include "bufsrv/client.h"
#include "client/cpp/runtime/fence.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/simulated/gpu.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using internal::Fence;

constexpr absl::Duration kAMoment = absl::Milliseconds(60);

// A process looks at its driver once.
void OnDriver(const char* host, const std::function<void()>& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      (setenv("SIMULATED_GPUS", host, 1), body(), exit(testing::Test::HasFailure() ? 1 : 0)),
      testing::ExitedWithCode(0), "");
}

Fence MarkAll() { return Must(Fence::Mark(Device::Cpu(), {})); }

uintptr_t BusyStream(int gpu = 0) {
  const uintptr_t stream = simulated::NewStream(gpu);
  simulated::Launch(stream, [] {});
  return stream;
}

TEST(ContextSyncTest, AMarkWaitsForNothingAndCoversEveryStreamOfEveryGpu) {
  OnDriver("old", [] {
    simulated::AddGpu();
    const std::array streams = {BusyStream(), BusyStream(1), BusyStream()};
    const Fence fence = MarkAll();
    for (const uintptr_t stream : streams) {
      absl::SleepFor(kAMoment);
      EXPECT_FALSE(Must(fence.HasEnded()));
      simulated::Finish(stream);
    }
    EXPECT_OK(fence.Wait({}));
  });
}

TEST(ContextSyncTest, NoMarkEndsBeforeItsWork) {
  OnDriver("old", [] {
    for (int seed = 0; seed < Rounds(40); ++seed) {
      std::mt19937 random(seed);
      std::vector<std::pair<uintptr_t, Fence>> marks;
      for (size_t count = 1 + random() % 4; count > 0; --count) {
        const uintptr_t stream = BusyStream();
        marks.emplace_back(stream, MarkAll());
      }
      for (const auto& [stream, fence] : marks) {
        absl::SleepFor(absl::Microseconds(random() % 500));
        ASSERT_FALSE(Must(fence.HasEnded()));
        simulated::Finish(stream);
      }
      for (const auto& [stream, fence] : marks) ASSERT_OK(fence.Wait({}));
    }
  });
}

TEST(ContextSyncTest, AFaultFailsTheFenceAndAnyOtherErrorKeepsItPending) {
  OnDriver("old", [] {
    BusyStream();
    const Fence fence = MarkAll();
    simulated::SetRefusing(true);
    absl::SleepFor(kAMoment);
    EXPECT_FALSE(Must(fence.HasEnded()));
    simulated::Fault();
    EXPECT_THAT(fence.Wait({}), Fails(absl::StatusCode::kUnavailable, "GPU work has failed"));
  });
}

TEST(ContextSyncTest, AFrameAndItsSlotFollowTheWork) {
  OnDriver("old", [] {
    const Daemon daemon;
    const Client client = Must(Client::Connect({daemon.folder()}));
    const Writer writer = Must(client.OpenWriter("c", 4, {1, Mode::kBroadcast, Device::Cpu()}));
    const Reader reader = Must(client.OpenReader("c"));
    const uintptr_t stream = simulated::NewStream();
    Loan loan = Must(writer.Loan({}, DType::kInt32));
    simulated::Launch(stream, [data = loan.data()] { *static_cast<int32_t*>(data) = 7; });
    ASSERT_OK(std::move(loan).Publish());
    EXPECT_FALSE(Must(reader.Wait(kAMoment)));
    simulated::Finish(stream);
    EXPECT_EQ(*static_cast<int32_t*>(Must(reader.Recv()).data()), 7);
    {
      const Loan discarded = Must(writer.Loan({}, DType::kInt32));
      simulated::Launch(stream, [data = discarded.data()] { *static_cast<int32_t*>(data) = 8; });
    }
    EXPECT_FALSE(writer.Loan({}, DType::kInt32, {.timeout = kAMoment}).ok());
    simulated::Finish(stream);
    EXPECT_OK(writer.Loan({}, DType::kInt32, {.timeout = absl::Seconds(10)}));
  });
}

TEST(ContextSyncTest, TheProgramsWorkIsFollowedOnADriverThatIsTooOldForUs) {
  OnDriver("ancient", [] {
    const uintptr_t stream = BusyStream();
    auto marking = std::async(MarkAll);
    EXPECT_EQ(marking.wait_for(absl::ToChronoMilliseconds(kAMoment)), std::future_status::timeout);
    simulated::Finish(stream);
    EXPECT_FALSE(marking.get().pending());
  });
}

}  // namespace
}  // namespace bufsrv::test
