// When a reader stays awake for a frame that is being filled. The GPU is simulated, and a reader is
// seen to be awake by its calls to sched_yield().
#include "common/ring/notice.h"

#include <atomic>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "bufsrv/client.h"
#include "client/cpp/channel/vigil.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/simulated/gpu.h"
#include "tests/cpp/support.h"

namespace {
std::atomic<int64_t> yields = 0;
}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" int __real_sched_yield();
extern "C" int __wrap_sched_yield() {
  ++yields;
  return __real_sched_yield();
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace bufsrv::test {
namespace {

constexpr int64_t kLargeFrame = 1 << 20;

// Whether no reader of this process is awake during a few milliseconds.
bool ReadersSleep() {
  const int64_t before = yields;
  absl::SleepFor(absl::Milliseconds(5));
  return yields == before;
}

struct Setting {
  int64_t frame_bytes = kLargeFrame;
  absl::Duration fill = {};
  absl::Duration growth = {};  // of the fill, with each frame
  Mode mode = Mode::kBroadcast;
  int readers = 1;
};

class NoticeTest : public testing::Test {
 protected:
  NoticeTest() { simulated::NewStream(); }  // so that the process has a context

  // Sends a few frames on a new channel, and says whether the next loan then wakes a reader.
  bool LoanWakes(const Setting& setting) {
    constexpr int kFrames = 4;
    const std::string name = absl::StrCat(++channels_);
    const Writer writer =
        Must(client_.OpenWriter(name, setting.frame_bytes, {1, setting.mode, Device::Cpu()}));
    const auto lend = [&] { return Must(writer.Loan({setting.frame_bytes}, DType::kUint8)); };
    std::atomic<int> received = 0;
    std::vector<std::jthread> readers(setting.readers);
    for (std::jthread& thread : readers) {
      thread = std::jthread([&received, reader = Must(client_.OpenReader(name))] {
        while (reader.Recv().ok()) ++received;
      });
    }
    for (int sent = 1; sent <= kFrames; ++sent) {
      Loan loan = lend();
      absl::SleepFor(setting.fill + sent * setting.growth);
      EXPECT_OK(std::move(loan).Publish());
      EXPECT_TRUE(Eventually([&] { return ReadersSleep() && received == sent; }));
    }
    const int64_t before = yields;
    const Loan unfinished = lend();
    absl::SleepFor(setting.fill + kFrames * setting.growth);
    EXPECT_TRUE(Eventually(ReadersSleep));
    const bool has_woken = yields > before;
    EXPECT_OK(writer.Close());
    return has_woken;
  }

  // On a busy host a reader may miss a notice, or be late for its usual spin.
  void ExpectWaking(const Setting& setting) {
    EXPECT_TRUE(Eventually([&] { return LoanWakes(setting); }));
  }
  void ExpectSleep(const Setting& setting) {
    int wakes = 0;
    for (int round = 0; round < 8; ++round) wakes += LoanWakes(setting) ? 1 : 0;
    EXPECT_LE(wakes, 2);
  }

  Daemon daemon_;
  Client client_ = Must(Client::Connect({daemon_.folder()}));
  int channels_ = 0;
};

TEST_F(NoticeTest, ALoanWakesAReaderOfPinnedSlots) {
  for (const Mode mode : {Mode::kBroadcast, Mode::kQueue, Mode::kLatest}) {
    ExpectWaking({.mode = mode});
  }
}

TEST_F(NoticeTest, AReaderOfSmallFramesSleeps) { ExpectSleep({.frame_bytes = 4096}); }

TEST_F(NoticeTest, ASlowWritersReaderWakesToo) { ExpectWaking({.fill = absl::Milliseconds(8)}); }

TEST_F(NoticeTest, AnUnsteadyWritersReaderSleeps) {
  ExpectSleep({.growth = absl::Milliseconds(7)});
}

TEST_F(NoticeTest, ReadersThatShareAQueueSleep) {
  ExpectSleep({.mode = Mode::kQueue, .readers = 2});
}

TEST(VigilTest, EachLossOfTheCoreHasItIgnoreNoticesForLonger) {
  ring::Notice notice = {};
  internal::Vigil vigil(notice);
  const auto heeds = [&] {
    for (int tries = 0; tries < 5; ++tries) {  // The margin may pass before the next line.
      notice.Give(ring::Notice::Clock::now());
      if (vigil.LongestSleep().count() == 0) return true;
    }
    return false;
  };
  vigil.CountFrame(/*is_pinned=*/false);
  EXPECT_FALSE(notice.IsAsked() || heeds());
  vigil.CountFrame(/*is_pinned=*/true);
  ASSERT_TRUE(notice.IsAsked() && heeds());
  for (const int expected : {4, 16, 64, 256, 1024, 1024}) {
    absl::SleepFor(absl::Microseconds(200));
    int ignored = 0;
    for (; ignored < 2000 && !heeds(); ++ignored) vigil.CountFrame(/*is_pinned=*/true);
    EXPECT_EQ(ignored, expected);
  }
}

TEST(VigilTest, ItSleepsUntilAFrameIsNearlyDueAndOnceItIsLate) {
  using Clock = ring::Notice::Clock;
  constexpr std::chrono::hours kHour(1);
  ring::Notice notice = {};
  internal::Vigil vigil(notice);
  vigil.CountFrame(/*is_pinned=*/true);
  EXPECT_EQ(vigil.LongestSleep(), Clock::duration::max());
  notice.Give(Clock::now() + kHour);
  EXPECT_GT(vigil.LongestSleep(), std::chrono::minutes(59));
  EXPECT_LE(vigil.LongestSleep(), kHour - ring::Notice::kMargin);
  notice.Give(Clock::now() - 2 * ring::Notice::kMargin);
  EXPECT_EQ(vigil.LongestSleep(), Clock::duration::max());
}

}  // namespace
}  // namespace bufsrv::test
