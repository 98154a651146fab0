// Channels through the C++ library, against a real daemon.
#include <poll.h>

#include <cstdlib>
#include <future>
#include <stdexcept>

#include "bufsrv/client.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using absl::StatusCode;

template <typename Value>
Array Scalar(Value& value) {
  return Must(Array::Wrap(&value, Must(Layout::Contiguous(DType::kInt32, {})), Device::Cpu()));
}

int32_t ValueOf(const Array& array) {
  int32_t value = 0;
  EXPECT_OK(Copy(array, Scalar(value)));
  return value;
}

class ChannelTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) HaveGpu();
  }

  Writer OpenWriter(Mode mode = Mode::kBroadcast) {
    return Must(client_.OpenWriter("c", 8, {.slots = 4, .mode = mode, .device = device_}));
  }

  const Device device_ = GetParam() ? Device::Cuda(0) : Device::Cpu();
  Daemon daemon_;
  Client client_ = Must(Client::Connect({daemon_.folder()}));
};

TEST_P(ChannelTest, OnlyPublishingALoanSendsIt) {
  const Writer writer = OpenWriter();
  const Reader reader = Must(client_.OpenReader("c"));
  for (int32_t value = 0; value < 9; ++value) {
    Loan loan = Must(writer.Loan({}, DType::kInt32, {.metadata = {{"k", "v"}}}));
    ASSERT_OK(Copy(Scalar(value), loan.buffer()));
    if (value == 8) {
      ASSERT_OK(std::move(loan).Publish());
    }
  }
  Frame frame = Must(reader.Recv());
  EXPECT_EQ(ValueOf(frame), 8);
  EXPECT_EQ(frame.sequence(), 0);
  EXPECT_EQ(frame.metadata().at("k"), "v");
  EXPECT_FALSE(frame.bundle());
  EXPECT_THAT(frame.Publish("x"), Fails(StatusCode::kInvalidArgument, "a frame's memory"));
  EXPECT_THAT(reader.Recv({.timeout = {}}), Fails(StatusCode::kDeadlineExceeded, "recv on 'c'"));
}

TEST_P(ChannelTest, WaitAnyAndTheDescriptorSayWhenRecvWouldNotWait) {
  const Writer writer = OpenWriter();
  const Writer silent = Must(client_.OpenWriter("silent", 8, {.device = device_}));
  const Reader idle = Must(client_.OpenReader("silent"));
  const Reader reader = Must(client_.OpenReader("c"));
  pollfd polled = {Must(reader.Descriptor()), POLLIN, 0};
  EXPECT_THAT(Must(WaitAny({&idle, &reader}, absl::Milliseconds(10))), testing::IsEmpty());
  EXPECT_EQ(poll(&polled, 1, 0), 0);
  auto ready = std::async(std::launch::async, [&] { return Must(WaitAny({&idle, &reader})); });
  const int32_t value = 1;
  ASSERT_OK(writer.Send(Scalar(value)));
  EXPECT_THAT(ready.get(), testing::ElementsAre(1));
  EXPECT_EQ(poll(&polled, 1, 20'000), 1);
  ASSERT_OK(reader.Recv({.timeout = {}}).status());
  EXPECT_EQ(poll(&polled, 1, 0), 0);
}

TEST_P(ChannelTest, AFrameHasSeveralArrays) {
  const int32_t x = 1;
  const int32_t y = 2;
  const Writer writer = OpenWriter();
  ASSERT_OK(writer.Send({{"y", Scalar(y)}, {"x", Scalar(x)}}));
  ASSERT_OK(writer.Close());
  const Reader reader = Must(client_.OpenReader("c"));
  const std::optional<Bundle> bundle = Must(reader.Recv()).bundle();
  if (!bundle) FAIL();
  EXPECT_EQ(bundle->key(0), "y");
  EXPECT_EQ(ValueOf(Must(bundle->Get("x"))), 1);
  EXPECT_THAT(bundle->Get("z"), Fails(StatusCode::kNotFound, "'z'"));
  EXPECT_THAT(reader.Recv(), Fails(StatusCode::kOutOfRange, "the stream has ended"));
}

TEST_P(ChannelTest, AWriterThatIsNotClosedIsLost) {
  const int32_t value = 5;
  EXPECT_OK(OpenWriter().Send(Scalar(value)));
  const Reader reader = Must(client_.OpenReader("c"));
  EXPECT_EQ(ValueOf(Must(reader.Recv())), 5);
  EXPECT_THAT(reader.Recv(), Fails(StatusCode::kAborted, "or was not closed"));
}

TEST_P(ChannelTest, ThreadsShareWritersAndReadersOfAQueue) {
  constexpr int32_t kEach = 500;
  const Writer writers[] = {OpenWriter(Mode::kQueue), OpenWriter(Mode::kQueue)};
  const Reader readers[] = {Must(client_.OpenReader("c")), Must(client_.OpenReader("c"))};
  std::vector<std::future<int64_t>> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.push_back(std::async([&, thread]() -> int64_t {
      for (int32_t value = 0; value < kEach; ++value) {
        EXPECT_OK(writers[thread % 2].Send(Scalar(value)));
      }
      return 0;
    }));
    threads.push_back(std::async([&, thread] {
      int64_t sum = 0;
      for (int count = 0; count < kEach; ++count) sum += ValueOf(Must(readers[thread % 2].Recv()));
      return sum;
    }));
  }
  int64_t total = 0;
  for (std::future<int64_t>& thread : threads) total += thread.get();
  EXPECT_EQ(total, 4 * kEach * (kEach - 1) / 2);
  client_.Close();
  const Client other = Must(Client::Connect({daemon_.folder()}));
  EXPECT_TRUE(Eventually([&] { return Must(other.GetStats()).total.reserved_bytes == 0; }));
}

TEST_P(ChannelTest, AClientsCloseSaysWhetherItsWritersHaveFailed) {
  const Writer first = OpenWriter(Mode::kBroadcast);
  const Reader reader = Must(client_.OpenReader("c"));
  ASSERT_OK(first.Close());
  ASSERT_EQ(reader.Recv().status().code(), absl::StatusCode::kOutOfRange);
  for (const bool failed : {true, false}) {
    const Client other = Must(Client::Connect({daemon_.folder()}));
    const Writer writer = Must(other.OpenWriter("c", 8, {.device = device_}));
    other.Close(failed);
    EXPECT_EQ(reader.Recv({.timeout = absl::Seconds(10)}).status().code(),
              failed ? absl::StatusCode::kAborted : absl::StatusCode::kOutOfRange);
  }
}

TEST_P(ChannelTest, AnAbortedReadersFrameReturnsThoughDroppedBeforeTheDaemonHears) {
  const Writer writer = OpenWriter(Mode::kQueue);
  const Reader other = Must(client_.OpenReader("c"));
  for (int32_t value : {1, 2}) {
    const Reader reader = Must(client_.OpenReader("c"));
    ASSERT_OK(writer.Send(Scalar(value)));
    std::optional<Frame> frame = Must(reader.Recv());
    if (value == 2) {  // One that was read is released after the GPU's work.
      EXPECT_EQ(ValueOf(*frame), value);
    }
    daemon_.WhilePaused([&] {
      EXPECT_OK(reader.Abort());
      frame.reset();
    });
    const Frame again = Must(other.Recv({.timeout = absl::Seconds(10)}));
    EXPECT_TRUE(again.redelivered());
    EXPECT_EQ(ValueOf(again), value);
  }
}

TEST_P(ChannelTest, AnExceptionReturnsAQueuesFrame) {
  const Writer writer = OpenWriter(Mode::kQueue);
  const Reader reader = Must(client_.OpenReader("c"));
  const int32_t value = 7;
  ASSERT_OK(writer.Send(Scalar(value)));
  const auto fail = [&] {
    const Frame frame = Must(reader.Recv());
    throw std::runtime_error("failed");
  };
  EXPECT_THROW(fail(), std::runtime_error);
  EXPECT_TRUE(Must(reader.Recv({.timeout = {}})).redelivered());
  EXPECT_FALSE(Must(reader.Wait({})));
}

TEST_P(ChannelTest, CloseGoesByWhatWasThrownSinceTheOpening) {
  const Writer jobs = OpenWriter(Mode::kQueue);
  const Reader reader = Must(client_.OpenReader("c"));
  const int32_t value = 7;
  ASSERT_OK(jobs.Send(Scalar(value)));
  Frame earlier = Must(reader.Recv());
  try {
    throw std::runtime_error("failed");
  } catch (const std::runtime_error&) {
    earlier.Close();
    Frame later = Must(reader.Recv({.timeout = {}}));
    EXPECT_EQ(later.deliveries(), 2);
    later.Close();
    EXPECT_OK(jobs.Close());
    EXPECT_OK(OpenWriter(Mode::kQueue).Close());
  }
  EXPECT_THAT(reader.Recv(), Fails(StatusCode::kAborted, ""));
  EXPECT_THAT(reader.Recv(), Fails(StatusCode::kOutOfRange, ""));
}

TEST_P(ChannelTest, AnEarlyReturnAcknowledgesNothing) {
  const Writer writer = OpenWriter(Mode::kQueue);
  const int32_t value = 7;
  ASSERT_OK(writer.Send(Scalar(value)));
  for (uint64_t count = 1; count <= 3; ++count) {
    const Reader reader = Must(client_.OpenReader("c"));
    EXPECT_EQ(Must(reader.Recv({.timeout = {}})).deliveries(), count);
    if (count == 3) {
      EXPECT_OK(reader.Close());
    }
  }
  EXPECT_FALSE(Must(Must(client_.OpenReader("c")).Wait({})));
}

TEST_P(ChannelTest, TwentyFailuresAreReportedAndTheFrameStays) {
  const Writer writer = OpenWriter(Mode::kQueue);
  const Reader reader = Must(client_.OpenReader("c", {.writers = 1}));
  const int32_t value = 7;
  ASSERT_OK(writer.Send(Scalar(value)));
  ASSERT_OK(writer.Close());
  for (int count = 0; count < 20; ++count) Must(reader.Recv()).Close({}, /*failed=*/true);
  EXPECT_THAT(reader.Recv(), Fails(StatusCode::kFailedPrecondition, "20 times on frame 0"));
  EXPECT_EQ(Must(reader.Recv()).deliveries(), 21);
  EXPECT_THAT(reader.Recv(), Fails(StatusCode::kOutOfRange, ""));
}

// Sends 1, and exits. The writer is on the stack, or else a static destructor sends 2 and closes
// it.
[[noreturn]] void WriteAndExit(const std::string& name, bool is_static, int status) {
  static struct Lasting {
    ~Lasting() {
      const int32_t last = 2;
      if (writer && writer->Send(Scalar(last)).ok()) writer->Close().IgnoreError();
    }
    std::optional<Writer> writer;
  } lasting;
  Writer writer = Must(Must(Client::Connect()).OpenWriter(name, 4, {.device = Device::Cpu()}));
  const int32_t first = 1;
  writer.Send(Scalar(first)).IgnoreError();
  if (is_static) lasting.writer = std::move(writer);
  exit(status);
}

// The parameters are those of WriteAndExit().
class ExitTest : public testing::TestWithParam<std::tuple<bool, int>> {};

TEST_P(ExitTest, OnlyACloseEndsTheStreamWell) {
  const auto [is_static, status] = GetParam();
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // The child runs this test from its start too, and must use our daemon.
  std::optional<Daemon> daemon;
  if (std::getenv("BUFSRV_IN_EXIT_TEST") == nullptr) {
    setenv("BUFSRV_ADDRESS", daemon.emplace().folder().c_str(), 1);
  }
  setenv("BUFSRV_IN_EXIT_TEST", "1", 1);
  EXPECT_EXIT(WriteAndExit("c", is_static, status), testing::ExitedWithCode(status), "");
  const Reader reader = Must(Must(Client::Connect()).OpenReader("c"));
  unsetenv("BUFSRV_IN_EXIT_TEST");
  unsetenv("BUFSRV_ADDRESS");
  for (int32_t value = 1; value <= (is_static ? 2 : 1); ++value) {
    EXPECT_EQ(ValueOf(Must(reader.Recv())), value);
  }
  EXPECT_THAT(reader.Recv(), Fails(is_static ? StatusCode::kOutOfRange : StatusCode::kAborted, ""));
}

INSTANTIATE_TEST_SUITE_P(, ExitTest, testing::Combine(testing::Bool(), testing::Values(0, 3)));
INSTANTIATE_TEST_SUITE_P(, ChannelTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "Cpu"; });

}  // namespace
}  // namespace bufsrv::test
