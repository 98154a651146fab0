// Who gets memory when several wait for it.
#include <deque>

#include "tests/cpp/open_store.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

class MemoryQueueTest : public testing::Test {
 protected:
  using Pending = std::future<absl::StatusOr<server::View>>;
  static constexpr absl::Duration kLong = absl::Seconds(60);

  static server::BlockSpec Units(int count) {
    return {Device::Cpu(),
            Must(Layout::Contiguous(DType::kUint8, {count * server::kAllocationUnit}))};
  }
  static bool IsReady(const Pending& pending, int milliseconds = 0) {
    return pending.wait_for(std::chrono::milliseconds(milliseconds)) == std::future_status::ready;
  }

  // The result alone keeps the buffer.
  Pending Ask(int units, absl::Duration timeout = kLong,
              const server::Cancellation& cancellation = {}) {
    return Later<server::View>([&](const auto& done) {
      store_.queue().Allocate(Units(units), timeout, cancellation, [done](const auto& block) {
        if (!block.ok()) return done(block.status());
        done(server::View{*block, (*block)->layout});
      });
    });
  }

  OpenStore store_{{.memory = {.limit = server::Quota(4 * server::kAllocationUnit)}}};
};

TEST_F(MemoryQueueTest, RequestsOfOneSizeAreServedInOrder) {
  std::optional<server::View> held = Must(Ask(4).get());
  std::deque<Pending> waiting;
  while (waiting.size() < 20) waiting.push_back(Ask(4));
  for (int turn = 0; turn < 40; ++turn) {
    held.reset();
    waiting.push_back(Ask(4));  // The holder asks again at once.
    held = Must(waiting.front().get());
    waiting.pop_front();
  }
}

TEST_F(MemoryQueueTest, SmallRequestsThatOverlapDoNotKeepALargeOneOut) {
  std::optional<server::View> small = Must(Ask(1).get());
  Pending large = Ask(4);
  Pending next = Ask(1);
  EXPECT_FALSE(IsReady(next, 100));
  small.reset();
  EXPECT_OK(large.get());
  EXPECT_OK(next.get());
}

TEST_F(MemoryQueueTest, ALargeRequestDoesNotKeepOutThoseThatItWaitsFor) {
  server::View small = Must(Ask(1).get());
  const Pending large = Ask(4);
  for (int step = 0; step < 100; ++step) small = Must(Ask(1).get());
  EXPECT_FALSE(IsReady(large));
}

TEST_F(MemoryQueueTest, ARequestWithNoTimeoutPassesThoseThatWait) {
  const server::View small = Must(Ask(1).get());
  const Pending large = Ask(4);
  EXPECT_OK(Ask(3, absl::ZeroDuration()).get());
  EXPECT_FALSE(IsReady(large));
}

TEST_F(MemoryQueueTest, AFailureCountsTheMemoryThatAPausedClientStillMaps) {
  OpenStore store({.memory = {.limit = server::Quota(4 * server::kAllocationUnit),
                              .unmap_wait = absl::Milliseconds(20)}});
  store.allocator().NoteMapped(*Must(store.MakeBuffer(Units(2))).block, /*session=*/1);
  EXPECT_THAT(store.MakeBuffer(Units(3), absl::Milliseconds(10)),
              Fails(absl::StatusCode::kResourceExhausted, "4.0 MiB is pooled"));
}

TEST_F(MemoryQueueTest, ARequestThatCanNeverFitFailsWithoutWaiting) {
  EXPECT_THAT(Ask(5, absl::InfiniteDuration()).get(),
              Fails(absl::StatusCode::kResourceExhausted, "no room"));
}

TEST_F(MemoryQueueTest, ACancelledRequestLeavesTheQueue) {
  const server::View held = Must(Ask(1).get());
  const server::Cancellation cancellation;
  const Pending large = Ask(4, kLong, cancellation);
  EXPECT_FALSE(IsReady(large));
  EXPECT_FALSE(store_.queue().IsEmpty(Device::Cpu()));
  cancellation.Cancel();
  EXPECT_TRUE(store_.queue().IsEmpty(Device::Cpu()));
}

}  // namespace
}  // namespace bufsrv::test
