// The completion queue, with simulated GPU work. `scripts/test --sanitize` runs these under
// ThreadSanitizer.
#include "client/cpp/runtime/completion_queue.h"

#include <future>
#include <random>
#include <thread>

#include "tests/cpp/simulated/gpu.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using internal::CompletionQueue;

// Counts how often it is finished.
struct Probe final : internal::Completion {
  bool OnPending(const internal::Fence& /*fence*/, Stream /*stream*/) override { return signals; }
  bool IsSignalled() const override { return signalled; }
  void Finish(const absl::Status& work) override {
    on_finish();
    failed = !work.ok();
    ++finished;
  }

  bool signals = false;
  std::function<void()> on_finish = [] {};
  std::atomic<bool> signalled = false;
  std::atomic<bool> failed = false;
  std::atomic<int> finished = 0;
};

class CompletionQueueTest : public testing::Test {
 protected:
  ~CompletionQueueTest() override {
    simulated::Finish(stream_);
    queue_.PollAll();
  }

  absl::Status Submit(const std::shared_ptr<Probe>& probe, uintptr_t stream) {
    ASSIGN_OR_RETURN(internal::Fence fence, internal::Fence::Mark(Device::Cpu(), stream));
    absl::Status failure = fence.failure();
    queue_.Submit(probe, std::move(fence), stream);
    return failure;
  }
  std::shared_ptr<Probe> SubmitAfterKernel(
      uintptr_t stream, std::shared_ptr<Probe> probe = std::make_shared<Probe>()) {
    simulated::Launch(stream, [] {});
    EXPECT_OK(Submit(probe, stream));
    return probe;
  }

  CompletionQueue& queue_ = CompletionQueue::Get();
  const uintptr_t stream_ = simulated::NewStream();
};

TEST_F(CompletionQueueTest, WithNoWorkItFinishesAtOnce) {
  const auto probe = std::make_shared<Probe>();
  ASSERT_OK(Submit(probe, stream_));
  EXPECT_EQ(probe->finished, 1);
  EXPECT_EQ(probe.use_count(), 1);
}

TEST_F(CompletionQueueTest, ItsThreadFinishesAfterTheWorkAndThenLetsGo) {
  for (const bool signals : {false, true}) {
    const auto probe = std::make_shared<Probe>();
    probe->signals = signals;
    SubmitAfterKernel(stream_, probe);
    queue_.PollAll();
    EXPECT_EQ(probe->finished, 0);
    simulated::Finish(stream_);
    EXPECT_TRUE(Eventually([&] { return probe.use_count() == 1; }));
    EXPECT_EQ(probe->finished, 1);
  }
}

TEST_F(CompletionQueueTest, ABacklogOnOneStreamDoesNotStarveAnother) {
  for (int count = 0; count < 100; ++count) SubmitAfterKernel(stream_);
  const uintptr_t other = simulated::NewStream();
  const auto probe = SubmitAfterKernel(other);
  simulated::Finish(other);
  EXPECT_TRUE(Eventually([&] { return probe->finished == 1; }));
}

TEST_F(CompletionQueueTest, AStallInOneRoundDoesNotPutOffTheNext) {
  // Only a round finishes those that the GPU signals.
  for (const int stall_ms : {1500, 0}) {
    const auto probe = std::make_shared<Probe>();
    probe->signals = true;
    probe->on_finish = [=] { std::this_thread::sleep_for(std::chrono::milliseconds(stall_ms)); };
    SubmitAfterKernel(stream_, probe);
    simulated::Finish(stream_);
    EXPECT_TRUE(Eventually([&] { return probe.use_count() == 1; }));
  }
}

TEST_F(CompletionQueueTest, APollDoesNotOvertakeAnotherThreadsFinish) {
  std::promise<void> entered;
  const auto probe = std::make_shared<Probe>();
  probe->on_finish = [&] {
    entered.set_value();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  };
  SubmitAfterKernel(stream_, probe);
  simulated::Finish(stream_);
  entered.get_future().wait();
  queue_.PollUrgent();
  EXPECT_EQ(probe->finished, 1);
}

TEST_F(CompletionQueueTest, OneThatIsSlowToGoHoldsUpNoCaller) {
  std::promise<void> entered;
  std::promise<void> proceed;
  auto slow = std::make_shared<Probe>();
  // As an unmap would, in the destructor.
  const auto unmap = [&entered, allowed = proceed.get_future().share()](const int* /*unused*/) {
    entered.set_value();
    allowed.wait();
  };
  slow->on_finish = [mapping = std::shared_ptr<const int>(nullptr, unmap)] {};
  SubmitAfterKernel(stream_, std::move(slow));
  simulated::Finish(stream_);
  entered.get_future().wait();

  const auto probe = SubmitAfterKernel(stream_);
  simulated::Finish(stream_);
  queue_.PollUrgent();
  EXPECT_EQ(probe->finished, 1);
  proceed.set_value();
}

TEST_F(CompletionQueueTest, DuringACaptureItIsRefusedOrDeferred) {
  internal::DeferredCompletions deferred;
  const auto probe = std::make_shared<Probe>();
  simulated::SetCapturing(true);
  EXPECT_THAT(Submit(probe, stream_), Fails(absl::StatusCode::kInvalidArgument, "capture"));
  deferred.SubmitOrDefer(probe, Device::Cpu(), stream_);
  deferred.Retry();
  simulated::SetCapturing(false);
  queue_.PollAll();
  EXPECT_EQ(probe->finished, 0);
  deferred.Retry();
  deferred.Retry();
  EXPECT_EQ(probe->finished, 1);
}

TEST_F(CompletionQueueTest, AFailedContextFinishesThemWithItsFailure) {
  const auto fail = [&] {
    const auto before = SubmitAfterKernel(stream_);
    simulated::Fault();
    const auto after = std::make_shared<Probe>();
    const bool refused = absl::IsUnavailable(Submit(after, stream_));
    _exit(refused && after->failed && Eventually([&] { return before->failed.load(); }) ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(fail(), testing::ExitedWithCode(0), "");
}

TEST_F(CompletionQueueTest, AmongManyThreadsEachFinishesOnceAndNeverEarly) {
  std::vector<std::jthread> threads(4);
  for (int seed = 0; seed < 4; ++seed) {
    threads[seed] = std::jthread([this, seed] {
      std::mt19937 random(seed);
      const uintptr_t stream = simulated::NewStream();
      std::vector<std::shared_ptr<Probe>> probes;
      for (int step = 0; step < Rounds(2000); ++step) {
        const auto& probe = probes.emplace_back(std::make_shared<Probe>());
        const auto has_run = std::make_shared<std::atomic<bool>>(false);
        probe->signals = random() % 2 == 0;
        probe->on_finish = [has_run] { EXPECT_TRUE(*has_run); };
        simulated::Launch(stream, [has_run, each = probe.get()] {
          *has_run = true;
          each->signalled = each->signals;
        });
        EXPECT_OK(Submit(probe, stream));
        if (random() % 8 == 0) simulated::Finish(stream);
        if (random() % 8 == 0) random() % 2 == 0 ? queue_.PollUrgent() : queue_.PollAll();
      }
      simulated::Finish(stream);
      queue_.PollAll();
      // Another thread's Submit() may have taken a signalled one out, and be about to finish it.
      for (const auto& probe : probes) {
        EXPECT_TRUE(Eventually([&] { return probe.use_count() == 1; }));
        EXPECT_EQ(probe->finished, 1);
      }
    });
  }
}

}  // namespace
}  // namespace bufsrv::test
