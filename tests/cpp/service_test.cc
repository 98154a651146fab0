// A served name's page: which calls a replica chooses, and who may settle them.
#include "common/ring/service.h"

#include <random>

#include "common/memory/memory.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using ring::CallState;

class ServicePageTest : public testing::Test {
 protected:
  absl::Time Tick() { return now_ += absl::Microseconds(1); }

  ring::CallRef Submit(int stub, int call, uint32_t signature, bool is_suspect = false) {
    ring::StubPage& own = page_.stubs[stub];
    page_.busy.Insert(stub);
    own.in_use.Insert(call);
    own.calls[call].arrival.Store(Tick());
    own.calls[call].deadline.Store(absl::InfiniteFuture());
    ring::Submit(page_, own.calls[call], signature, is_suspect);
    return {&own, &own.calls[call]};
  }
  std::vector<ring::Candidate> TakeBatch(size_t count) {
    std::vector<ring::Candidate> batch = ring::Choose(page_, {count, /*stacks=*/true}, Tick());
    for (const ring::Candidate& each : batch) EXPECT_TRUE(ring::Take(each, 0, now_));
    return batch;
  }

  const std::unique_ptr<Region> region_ = Must(HostMemory()->Allocate(sizeof(ring::ServicePage)));
  ring::ServicePage& page_ = *reinterpret_cast<ring::ServicePage*>(region_->data());
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(ServicePageTest, OnlyItsReplicaSettlesACallAndAWithdrawnOneNeverWaitsAgain) {
  const ring::CallRef call = Submit(3, 5, 1);
  const ring::Candidate seen = TakeBatch(1).at(0);
  EXPECT_FALSE(ring::Take(seen, 1, now_));
  ring::Settle(page_, call, 1, CallState::kLost);
  EXPECT_EQ(ring::Withdraw(*call.slot), CallState::kTaken);
  ring::Settle(page_, call, 0, CallState::kWaiting);
  EXPECT_TRUE(TakeBatch(1).empty());
  EXPECT_EQ(ring::Withdraw(*call.slot), CallState::kAnswered);
  EXPECT_EQ(ring::Withdraw(*call.slot), CallState::kFree);
}

// Each call that is answered is followed by another at once, so the replica is always overloaded.
TEST_F(ServicePageTest, NoCallStarvesWhateverTheShapes) {
  constexpr int kStubs = 20;
  constexpr int kMostCalls = 8;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same each time
  const auto submit = [&](int stub, int call) {
    Submit(stub, call, random() % 10 == 0 ? random() % 50 : 1, random() % 100 == 0);
  };
  for (int stub = 0; stub < kStubs; ++stub) {
    for (int call = 0; call <= stub % kMostCalls; ++call) submit(stub, call);
  }
  std::map<const ring::CallSlot*, int> submitted_in;
  for (int round = 0; round < 5000; ++round) {
    const std::vector<ring::Candidate> batch = TakeBatch(6);
    ASSERT_FALSE(batch.empty());
    for (const auto& [call, state, arrival, is_oldest] : batch) {
      ASSERT_TRUE(batch.size() == 1 || state.may_have_company(/*stacks=*/true));
      ASSERT_EQ(+state.signature, +batch[0].state.signature);
      ASSERT_LE(round - std::exchange(submitted_in[call.slot], round), kStubs * kMostCalls);
      submit(static_cast<int>(call.stub - page_.stubs.data()),
             static_cast<int>(call.slot - call.stub->calls.data()));
    }
  }
  for (const auto& [slot, round] : submitted_in) EXPECT_GE(round, 5000 - kStubs * kMostCalls);
  EXPECT_EQ(submitted_in.size(), 82);
}

}  // namespace
}  // namespace bufsrv::test
