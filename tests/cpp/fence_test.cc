// Buffers and channels in host memory, in a process whose GPU work is simulated, so that a test
// decides when it ends. tests/python/channels/test_gpu_channels.py has the same cases on a real
// GPU.
#include <future>
#include <stdexcept>
#include <vector>

#include "absl/time/clock.h"
#include "bufsrv/client.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/simulated/gpu.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using absl::StatusCode;

constexpr absl::Duration kBriefly = absl::Milliseconds(60);
constexpr absl::Duration kLong = absl::Seconds(10);

int32_t ValueOf(const Buffer& frame) { return *static_cast<int32_t*>(frame.data()); }

// The parameter is whether calls name their stream.
class FenceTest : public testing::TestWithParam<bool> {
 protected:
  ~FenceTest() override { simulated::Finish(stream_); }

  Client Connect() const { return Must(Client::Connect({folder_})); }
  Writer OpenWriter(int slots, Mode mode = Mode::kBroadcast) {
    return Must(client_.OpenWriter("c", 4, {slots, mode, Device::Cpu()}));
  }
  Reader OpenReader() { return Must(client_.OpenReader("c")); }

  // Publishes a frame that a kernel on `stream` has yet to write.
  void Queue(const Writer& writer, int32_t value, uintptr_t stream) {
    Loan loan = Must(writer.Loan({}, DType::kInt32, {.timeout = kLong, .stream = Named(stream)}));
    simulated::Launch(stream,
                      [value, data = loan.data()] { *static_cast<int32_t*>(data) = value; });
    ASSERT_OK(std::move(loan).Publish());
  }
  void Queue(const Writer& writer, int32_t value) { Queue(writer, value, stream_); }
  void Send(const Writer& writer, int32_t value) {
    Queue(writer, value);
    simulated::Finish(stream_);
  }

  // Makes a buffer, and drops it while a kernel has yet to write it.
  void DropWithWorkQueued(const Client& client) {
    Buffer buffer = Must(client.Empty({}, DType::kInt32, {Device::Cpu()}));
    simulated::Launch(stream_, [data = buffer.data()] { *static_cast<int32_t*>(data) = 1; });
    buffer.Close(Named(stream_));
  }

  static bool HasRoom(const Writer& writer, absl::Duration timeout) {
    return writer.Loan({}, DType::kInt32, {.timeout = timeout}).ok();
  }
  static Stream Named(uintptr_t stream) { return GetParam() ? Stream(stream) : std::nullopt; }

  // Checks what a fault has left in the queue: the frames 1 and 2, and a lost writer. A new reader
  // in this process is soon lost too, so it may take several.
  void ExpectBothFramesAndThenTheLoss() {
    std::vector<absl::StatusOr<Frame>> got;
    ASSERT_TRUE(Eventually([&] {
      got.clear();
      const Reader next = Must(client_.OpenReader("c", {.timeout = kLong}));
      while (got.size() < 3) got.push_back(next.Recv({.timeout = kLong}));
      EXPECT_OK(next.Abort());  // leaves the frames to the next one
      return got[0].ok() && got[1].ok() && absl::IsAborted(got[2].status());
    }));
    if (got[0]->sequence() != 0) std::swap(got[0], got[1]);  // It may have gone behind the other.
    EXPECT_TRUE(got[0]->redelivered());
    EXPECT_EQ(ValueOf(*got[0]), 1);
    EXPECT_EQ(ValueOf(Must(got[1])), 2);
    EXPECT_THAT(got[2], Fails(StatusCode::kAborted, "has died, failed"));
  }

  // For a case that leaves its mark on the process.
  template <typename Body>
  void InOwnProcess(Body body) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT((body(), daemon_.reset(), exit(HasFailure() ? 1 : 0)), testing::ExitedWithCode(0),
                "");
  }

  const uintptr_t stream_ = simulated::NewStream();
  std::optional<Daemon> daemon_{std::in_place};
  const std::string folder_ = daemon_->folder();
  Client client_ = Connect();
};

TEST_P(FenceTest, AFrameComesWhenTheGpuWritesItsWord) {
  const Writer writer = OpenWriter(2);
  const Reader reader = OpenReader();
  const int writes = simulated::StreamWrites();
  Queue(writer, 7);
  EXPECT_FALSE(Must(reader.Wait(kBriefly)));
  simulated::Finish(stream_);
  EXPECT_EQ(simulated::StreamWrites(), writes + 1);
  EXPECT_EQ(ValueOf(Must(reader.Recv({.timeout = {}}))), 7);
}

TEST_P(FenceTest, ASlotComesBackAfterTheReadersWork) {
  const Writer writer = OpenWriter(1);
  const Reader reader = OpenReader();
  Send(writer, 7);
  int32_t seen = 0;
  {
    const Frame frame = Must(reader.Recv({.stream = Named(stream_)}));
    simulated::Launch(stream_,
                      [&seen, data = frame.data()] { seen = *static_cast<int32_t*>(data); });
  }
  EXPECT_FALSE(HasRoom(writer, kBriefly));
  simulated::Finish(stream_);
  EXPECT_TRUE(HasRoom(writer, {}));
  EXPECT_EQ(seen, 7);
}

TEST_P(FenceTest, OnlyANamedStreamIsFollowed) {
  const Writer writer = OpenWriter(1);
  const Reader reader = OpenReader();
  const uintptr_t other = simulated::NewStream();
  simulated::Launch(other, [] {});
  Send(writer, 7);
  EXPECT_EQ(Must(reader.Wait(kBriefly)), GetParam());
  simulated::Finish(other);
  EXPECT_TRUE(Must(reader.Wait({})));
}

TEST_P(FenceTest, ADiscardedLoanKeepsItsSlotUntilItsWorkEnds) {
  const Writer writer = OpenWriter(1);
  {
    const Loan loan = Must(writer.Loan({}, DType::kInt32, {.stream = Named(stream_)}));
    simulated::Launch(stream_, [data = loan.data()] { *static_cast<int32_t*>(data) = 1; });
  }
  EXPECT_FALSE(HasRoom(writer, kBriefly));
  simulated::Finish(stream_);
  EXPECT_TRUE(HasRoom(writer, {}));
}

TEST_P(FenceTest, TheStreamEndsAfterPendingFrames) {
  std::optional<Writer> writer = OpenWriter(2);
  const Reader reader = OpenReader();
  Queue(*writer, 1);
  auto closing = std::async([&] { return writer->Close(); });
  EXPECT_EQ(closing.wait_for(absl::ToChronoMilliseconds(kBriefly)), std::future_status::timeout);
  simulated::Finish(stream_);
  EXPECT_OK(closing.get());
  EXPECT_EQ(ValueOf(Must(reader.Recv())), 1);
  EXPECT_THAT(reader.Recv(), Fails(StatusCode::kOutOfRange, ""));

  writer = OpenWriter(2);
  Queue(*writer, 2);
  writer.reset();  // does not wait
  EXPECT_FALSE(Must(reader.Wait(kBriefly)));
  simulated::Finish(stream_);
  EXPECT_EQ(ValueOf(Must(reader.Recv())), 2);
  EXPECT_THAT(reader.Recv({.timeout = kLong}), Fails(StatusCode::kAborted, ""));
}

TEST_P(FenceTest, LatestKeepsAFinishedFrameWhileNewerOnesArePending) {
  const Writer writer = OpenWriter(3, Mode::kLatest);
  const Reader reader = OpenReader();
  Send(writer, 1);
  Queue(writer, 2);
  Queue(writer, 3);
  EXPECT_FALSE(HasRoom(writer, kBriefly));
  EXPECT_EQ(ValueOf(Must(reader.Recv())), 1);
  simulated::Finish(stream_);
  EXPECT_EQ(ValueOf(Must(reader.Recv())), 3);
  EXPECT_EQ(reader.dropped(), 1);
}

TEST_P(FenceTest, AReleaseDuringACaptureWaitsForTheNextCall) {
  const Writer writer = OpenWriter(1);
  const Reader reader = OpenReader();
  Send(writer, 7);
  {
    const Frame frame = Must(reader.Recv({.stream = Named(stream_)}));
    EXPECT_EQ(ValueOf(frame), 7);
    simulated::SetCapturing(true);
  }
  EXPECT_FALSE(HasRoom(writer, kBriefly));
  simulated::SetCapturing(false);
  EXPECT_TRUE(HasRoom(writer, {}));
}

TEST_P(FenceTest, ABufferIsReleasedAfterItsWorkAndBeforeTheNextRequest) {
  for (int round = 0; round < 200; ++round) {
    DropWithWorkQueued(client_);
    ASSERT_EQ(Must(client_.GetStats()).total.buffers, 1);
    simulated::Finish(stream_);
    ASSERT_EQ(Must(client_.GetStats()).total.buffers, 0);
  }
}

TEST_P(FenceTest, AClosedClientsSessionLastsUntilItsReleases) {
  DropWithWorkQueued(Connect());
  absl::SleepFor(kBriefly);
  EXPECT_EQ(Must(client_.GetStats()).total.buffers, 1);
  const Buffer neighbour = Must(client_.Empty({}, DType::kInt32, {Device::Cpu()}));
  simulated::Finish(stream_);
  EXPECT_TRUE(Eventually([&] { return Must(client_.GetStats()).total.clients == 1; }));
  const Usage usage = Must(client_.GetStats()).total;
  EXPECT_EQ(usage.buffers, 1);
  EXPECT_EQ(usage.retired_bytes, 0);
}

TEST_P(FenceTest, ABufferDroppedDuringACaptureWaitsForItsOwnClientsNextCall) {
  const Client other = Connect();
  simulated::SetCapturing(true);
  DropWithWorkQueued(client_);
  simulated::SetCapturing(false);
  simulated::Finish(stream_);
  EXPECT_EQ(Must(other.GetStats()).total.buffers, 1);
  EXPECT_EQ(Must(client_.GetStats()).total.buffers, 0);
}

TEST_P(FenceTest, ManyFramesWrapTheBoard) {
  const Writer writer = OpenWriter(8);
  const Reader reader = OpenReader();
  for (int first = 0; first < 3000; first += 8) {
    for (int value = first; value < first + 8; ++value) Queue(writer, value);
    ASSERT_FALSE(Must(reader.Wait({})));
    simulated::Finish(stream_);
    for (int value = first; value < first + 8; ++value) {
      ASSERT_EQ(ValueOf(Must(reader.Recv({.timeout = {}}))), value);
    }
  }
}

TEST_P(FenceTest, WithoutPinningTheCpuOpensTheGate) {
  InOwnProcess([&] {
    simulated::RefusePinning();
    const Writer writer = OpenWriter(2);
    const Reader reader = OpenReader();
    Queue(writer, 7);
    EXPECT_FALSE(Must(reader.Wait(kBriefly)));
    simulated::Finish(stream_);
    EXPECT_EQ(ValueOf(Must(reader.Recv({.timeout = kLong}))), 7);
    EXPECT_EQ(simulated::StreamWrites(), 0);
  });
}

TEST_P(FenceTest, AFaultLosesTheProcessesEndpoints) {
  InOwnProcess([&] {
    const Writer writer = OpenWriter(4, Mode::kQueue);
    const Reader reader = OpenReader();
    Send(writer, 1);
    Send(writer, 2);
    const Frame held = Must(reader.Recv());
    Queue(writer, 3);
    simulated::Fault();
    EXPECT_TRUE(Eventually([&] { return !writer.WaitReaders(0).ok() && !reader.Wait({}).ok(); }));
    EXPECT_THAT(reader.Recv(), Fails(StatusCode::kUnavailable, "the reader is lost"));
    ExpectBothFramesAndThenTheLoss();
  });
}

TEST_P(FenceTest, AFaultReturnsAFrameThatIsDroppedBeforeTheDaemonHears) {
  InOwnProcess([&] {
    const Writer writer = OpenWriter(4, Mode::kQueue);
    const Reader reader = OpenReader();
    Send(writer, 1);
    Send(writer, 2);
    std::vector<Frame> held = {Must(reader.Recv()), Must(reader.Recv())};
    daemon_->WhilePaused([&] {
      simulated::Fault();
      EXPECT_TRUE(Eventually([&] { return !reader.Wait({}).ok(); }));
      held.clear();
    });
    ExpectBothFramesAndThenTheLoss();
  });
}

TEST_P(FenceTest, AClientThatClosesAfterACaptureStillReleases) {
  for (const bool closes_during_it : {false, true}) {
    const Client other = Connect();
    simulated::SetCapturing(true);
    DropWithWorkQueued(other);
    simulated::SetCapturing(closes_during_it);
    other.Close();
    simulated::SetCapturing(false);
    absl::SleepFor(kBriefly);
    const Buffer neighbour = Must(client_.Empty({}, DType::kInt32, {Device::Cpu()}));
    EXPECT_EQ(Must(client_.GetStats()).total.buffers, 2);
    simulated::Finish(stream_);
    EXPECT_TRUE(Eventually([&] { return Must(client_.GetStats()).total.clients == 1; }));
    EXPECT_EQ(Must(client_.GetStats()).total.buffers, 1);
    EXPECT_EQ(Must(client_.GetStats()).total.retired_bytes, 0);
  }
}

TEST_P(FenceTest, AnErrorThatLeavesTheWorkRunningReleasesNothing) {
  for (const bool before_the_mark : {false, true}) {
    Buffer buffer = Must(client_.Empty({}, DType::kInt32, {Device::Cpu()}));
    simulated::Launch(stream_, [data = buffer.data()] { *static_cast<int32_t*>(data) = 1; });
    simulated::SetRefusing(before_the_mark);
    buffer.Close(Named(stream_));
    simulated::SetRefusing(true);
    absl::SleepFor(kBriefly);
    EXPECT_EQ(Must(client_.GetStats()).total.buffers, 1);
    simulated::SetRefusing(false);
    simulated::Finish(stream_);
    EXPECT_EQ(Must(client_.GetStats()).total.buffers, 0);
  }
}

TEST_P(FenceTest, AFaultOnOneGpuReleasesNothingThatAnotherStillWrites) {
  InOwnProcess([&] {
    simulated::AddGpu();
    const uintptr_t second = simulated::NewStream(1);
    Buffer early = Must(client_.Empty({}, DType::kInt32, {Device::Cpu()}));
    Buffer late = Must(client_.Empty({}, DType::kInt32, {Device::Cpu()}));
    simulated::Launch(stream_, [] {});
    for (const Buffer* buffer : {&early, &late}) {
      simulated::Launch(second, [data = buffer->data()] { *static_cast<int32_t*>(data) = 1; });
    }
    early.Close(Named(second));
    simulated::Fault();
    late.Close(Named(second));
    absl::SleepFor(kBriefly);
    EXPECT_EQ(Must(client_.GetStats()).total.buffers, 2);
    simulated::Finish(second);
    EXPECT_EQ(Must(client_.GetStats()).total.buffers, 0);
  });
}

TEST_P(FenceTest, APublishNeverPinsMemory) {
  InOwnProcess([&] {
    const Writer writer = OpenWriter(2);
    const Reader reader = OpenReader();
    simulated::AddGpu();  // after the endpoints have prepared theirs
    const uintptr_t second = simulated::NewStream(1);
    const int pinnings = simulated::PinningsOnThisThread();
    const auto is_signalled = [&] {
      const int writes = simulated::StreamWrites();
      Queue(writer, 7, second);
      simulated::Finish(second);
      EXPECT_EQ(ValueOf(Must(reader.Recv({.timeout = kLong}))), 7);
      return simulated::StreamWrites() > writes;
    };
    EXPECT_FALSE(is_signalled());
    EXPECT_TRUE(Eventually(is_signalled));
    EXPECT_EQ(simulated::PinningsOnThisThread(), pinnings);
  });
}

TEST_P(FenceTest, AFailedReadersWorkKeepsItsMemoryFromTheWriter) {
  const Writer writer = OpenWriter(1, Mode::kQueue);
  const Reader reader = OpenReader();
  Send(writer, 7);
  const uintptr_t slow = simulated::NewStream();
  int32_t seen = 0;
  const auto fail = [&] {
    const Frame frame = Must(reader.Recv({.stream = Named(slow)}));
    simulated::Launch(slow, [&seen, data = frame.data()] { seen = *static_cast<int32_t*>(data); });
    throw std::runtime_error("failed");
  };
  EXPECT_THROW(fail(), std::runtime_error);
  Frame again = Must(reader.Recv({.timeout = {}}));
  EXPECT_TRUE(again.redelivered());
  again.Close();
  Send(writer, 8);
  simulated::Finish(slow);
  EXPECT_EQ(seen, 7);
  EXPECT_EQ(ValueOf(Must(reader.Recv({.timeout = kLong}))), 8);
}

TEST_P(FenceTest, AQueueEndsForOthersOnceAnAcknowledgedFramesWorkHasEnded) {
  const Writer writer = OpenWriter(2, Mode::kQueue);
  const Reader reader = OpenReader();
  const Reader other = OpenReader();
  Send(writer, 1);
  Send(writer, 2);
  ASSERT_OK(writer.Close());
  const uintptr_t slow[] = {simulated::NewStream(), simulated::NewStream()};
  std::optional<Buffer> view;  // It keeps the second frame's gate closed.
  for (const uintptr_t stream : slow) {
    Frame frame = Must(reader.Recv({.stream = Named(stream)}));
    simulated::Launch(stream, [data = frame.data()] { EXPECT_NE(data, nullptr); });
    if (stream == slow[1]) view = frame;
    frame.Close();
  }
  for (const uintptr_t stream : slow) {
    EXPECT_FALSE(Must(other.Wait(kBriefly)));
    simulated::Finish(stream);
  }
  EXPECT_THAT(other.Recv({.timeout = kLong}), Fails(StatusCode::kOutOfRange, ""));
}

TEST_P(FenceTest, AnAbortDoesNotWaitForEverForAKernel) {
  const Writer writer = OpenWriter(2);
  const Reader reader = OpenReader();
  Queue(writer, 1);
  EXPECT_OK(writer.Abort());
  EXPECT_THAT(reader.Recv({.timeout = kLong}), Fails(StatusCode::kAborted, ""));
}

TEST_P(FenceTest, AFailingExitDoesNotWaitForEverForAKernel) {
  const auto fail = [&] {
    const Writer writer = OpenWriter(2);
    Queue(writer, 1);
    daemon_.reset();
    exit(3);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(fail(), testing::ExitedWithCode(3), "");
}

INSTANTIATE_TEST_SUITE_P(, FenceTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OneStream" : "AllWork"; });

}  // namespace
}  // namespace bufsrv::test
