#include "client/cpp/runtime/watch.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "client/cpp/runtime/wait.h"

namespace bufsrv::internal {
namespace {

// Sooner than a quiet watch's own next look could make it true.
template <typename Condition>
bool Soon(Condition condition) {
  constexpr Backoff kPolls = {.longest = std::chrono::milliseconds(1)};
  return WaitUntil(condition, kPolls, {}, absl::Seconds(1)).value_or(false);
}

// A number that one thread raises, and a watch reads.
struct Signal {
  ring::Bell bell = {};
  std::atomic<int> sent = 0;
  std::atomic<int> seen = -1;
};

Watch WatchSignal(const std::shared_ptr<Signal>& signal, ring::Readiness readiness) {
  const auto look = [signal, readiness] {
    signal->seen = signal->sent.load();
    return readiness;
  };
  return *Watch::Start({signal, &signal->bell}, look);
}

TEST(Watch, HearsEveryRingOfMoreBellsThanOneThreadServes) {
  std::vector<std::shared_ptr<Signal>> signals(300);
  std::vector<Watch> watches;
  for (auto& signal : signals) {
    signal = std::make_shared<Signal>();
    watches.push_back(WatchSignal(signal, ring::Readiness::kNothing));
  }
  for (int round = 1; round <= 5; ++round) {
    for (const auto& signal : signals) {
      signal->sent = round;
      signal->bell.Ring();
      ASSERT_TRUE(Soon([&] { return signal->seen == round; }));
    }
  }
}

TEST(Watch, PollsWhatIsPendingAndLooksWhenPoked) {
  const auto pending = std::make_shared<Signal>();
  const auto quiet = std::make_shared<Signal>();
  const Watch polls = WatchSignal(pending, ring::Readiness::kPending);
  const Watch sleeps = WatchSignal(quiet, ring::Readiness::kNothing);
  for (int round = 1; round <= 6; ++round) {
    pending->sent = quiet->sent = round;
    round % 2 == 0 ? sleeps.Poke() : Watch::PokeAll();
    ASSERT_TRUE(Soon([&] { return pending->seen == round && quiet->seen == round; }));
    pending->sent = -round;
    ASSERT_TRUE(Soon([&] { return pending->seen == -round; }));
  }
}

TEST(Watch, LetsGoOfWhatItKeptOnceItIsDestroyed) {
  const auto signal = std::make_shared<Signal>();
  const auto churn = [&] {
    for (int round = 0; round < 500; ++round) WatchSignal(signal, ring::Readiness::kNothing);
  };
  std::thread other(churn);
  churn();
  other.join();
  EXPECT_TRUE(Soon([&] {
    Watch::PokeAll();
    return signal.use_count() == 1;
  }));
}

}  // namespace
}  // namespace bufsrv::internal
