// The C++ library against a real daemon, in another process.
#include "bufsrv/client.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <numeric>

#include "absl/time/clock.h"
#include "bufsrv/images.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

class ClientTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) HaveGpu();
  }

  Buffer Put(const std::vector<int32_t>& values, PutOptions options = {}) {
    options.device = device_;
    const Layout layout = Must(Layout::Contiguous(DType::kInt32, {std::ssize(values)}));
    return Must(client_.Put(Must(Array::Wrap(values.data(), layout, Device::Cpu())), options));
  }

  static std::vector<int32_t> Read(const Array& array) {
    std::vector<int32_t> values(array.layout().elements());
    const Layout layout = Must(Layout::Contiguous(DType::kInt32, array.shape()));
    EXPECT_OK(Copy(array, Must(Array::Wrap(values.data(), layout, Device::Cpu()))));
    return values;
  }

  Usage Total() { return Must(client_.GetStats()).total; }

  const Device device_ = GetParam() ? Device::Cuda(0) : Device::Cpu();
  Daemon daemon_;
  const std::string& folder_ = daemon_.folder();
  Client client_ = Must(Client::Connect({folder_}));
};

TEST_P(ClientTest, PutsGetsAndConverts) {
  const uint64_t version =
      Put({1, 2, 3, 4, 5, 6}, {.name = "x", .metadata = {{"k", "v"}}}).version();
  const Buffer buffer = Must(client_.Get("x"));
  EXPECT_EQ(buffer.version(), version);
  EXPECT_EQ(buffer.metadata().at("k"), "v");
  EXPECT_EQ(buffer.device(), device_);
  EXPECT_EQ(buffer.GetIpcHandle().ok(), device_.is_gpu());

  const Buffer turned = Must(Must(buffer.Reshape({2, -1})).Permute({1, 0}));
  const Buffer result = Must(
      client_.Convert(turned, {.dtype = DType::kFloat16, .how = {.scale = {1, 10}, .axis = 1}}));
  EXPECT_THAT(Read(result), ElementsAre(1, 40, 2, 50, 3, 60));
  EXPECT_THAT(Read(Must(client_.Stack({Must(result.Index({0})), Must(result.Index({-1}))}))),
              ElementsAre(1, 40, 3, 60));
  ASSERT_OK(client_.Copy(Must(buffer.Index({Range{.step = -1}})), "x"));
  EXPECT_THAT(Read(buffer), ElementsAre(6, 5, 4, 3, 2, 1));
  EXPECT_THAT(Must(client_.List()).at(0).holders, ElementsAre(getpid()));
}

TEST_P(ClientTest, ResizesHereAndInTheDaemon) {
  const auto put = [&](const std::vector<int32_t>& values, const Dims& shape) {
    return Must(Put(values, {.dtype = DType::kFloat32}).Reshape(shape));
  };
  Buffer wide = put({1, 3, 5, 7, 1, 3, 5, 7}, {2, 4, 1});
  const Buffer dot = put({9}, {1, 1, 1});
  const Resizing how = {.antialias = false, .scale = {10}};
  const Buffer out = Must(client_.Empty({2, 1, 1, 2}, DType::kFloat32, {.device = device_}));
  ASSERT_OK(Resize({wide, dot}, out, how));
  EXPECT_THAT(Read(out), ElementsAre(20, 60, 90, 90));

  ASSERT_OK(wide.Publish("wide").status());
  const Buffer crops = Must(client_.Resize({dot, "wide"}, 1, 2, DType::kFloat16,
                                           {.device = device_,
                                            .how = {.filter = Filter::kNearest, .fill = {4}},
                                            .boxes = put({2, 0, 4, 1, 0, 0, 1, 1}, {2, 4}),
                                            .sources = Put({1, 2})}));
  EXPECT_THAT(crops.shape(), ElementsAre(2, 1, 1, 2));
  EXPECT_EQ(crops.device(), device_);
  EXPECT_THAT(Read(crops), ElementsAre(5, 7, 4, 4));

  EXPECT_THAT(client_.Resize({dot, "gone"}, 1, 2, DType::kFloat16),
              Fails(StatusCode::kNotFound, "resize: image 1"));
  EXPECT_THAT(client_.Resize({dot}, 1, 2, DType::kFloat16, {.how = {.fit = Fit{9}}}),
              Fails(StatusCode::kInvalidArgument, "is unknown"));
  wide.Close();
  EXPECT_THAT(Resize({dot, wide}, out),
              Fails(StatusCode::kInvalidArgument, "resize: image 1: the buffer is closed"));
}

TEST_P(ClientTest, AViewOutlivesItsBufferItsNameAndItsClient) {
  Buffer buffer = Put({1, 2, 3}, {.name = "x"});
  const Array tail = Must(buffer.Index({Range{.start = 1}}));
  buffer.Close();
  EXPECT_EQ(buffer.data(), nullptr);
  EXPECT_THAT(buffer.Publish("y"),
              Fails(StatusCode::kInvalidArgument, "publish: the buffer is closed"));
  ASSERT_OK(client_.Delete("x"));
  client_.Close();
  client_ = Must(Client::Connect({folder_}));
  Put({7, 7, 7});
  EXPECT_THAT(Read(tail), ElementsAre(2, 3));
}

TEST_P(ClientTest, AReferenceOpensOnceItsBufferIsGone) {
  const std::string reference = Must(Put({5}).Share());
  EXPECT_THAT(Read(Must(Buffer::Open(reference))), ElementsAre(5));
  EXPECT_TRUE(Eventually([&] { return Total().reserved_bytes == 0; }));
  EXPECT_THAT(Buffer::Open(reference), Fails(StatusCode::kNotFound, "gone"));
}

TEST_P(ClientTest, AReferenceKeepsItsBufferForAsManyOpensAsAreAsked) {
  const std::string reference = Must(Put({5}).Share({}, /*opens=*/3));
  for (int opens = 0; opens < 3; ++opens) {
    EXPECT_EQ(Total().buffers, 1);
    EXPECT_THAT(Read(Must(Buffer::Open(reference))), ElementsAre(5));
  }
  EXPECT_TRUE(Eventually([&] { return Total().buffers == 0; }));
  EXPECT_THAT(Put({5}).Share({}, -1), Fails(StatusCode::kInvalidArgument, "-1 times"));
}

TEST_P(ClientTest, EachFailureHasItsCode) {
  EXPECT_THAT(client_.Get("x"), Fails(StatusCode::kNotFound, "'x'"));
  EXPECT_THAT(client_.Get("\xFF"), Fails(StatusCode::kInvalidArgument, "not UTF-8"));
  EXPECT_THAT(client_.Get("x", {absl::Milliseconds(5)}),
              Fails(StatusCode::kDeadlineExceeded, "5ms"));
  EXPECT_THAT(client_.Zeros({1 << 30}, DType::kUint8, {device_}),
              Fails(StatusCode::kResourceExhausted, "1.0 GiB"));
  EXPECT_THAT(client_.Empty({1}, DType::kUint8, {Device::Cuda(63)}),
              Fails(StatusCode::kUnavailable, "no GPU 63"));
  EXPECT_THAT(Client::Connect({folder_ + "/none"}), Fails(StatusCode::kUnavailable, "no daemon"));
}

TEST_P(ClientTest, TheDaemonsDeathEndsAWaitAndTheNextCallReconnects) {
  const Buffer old = Put({1}, {.name = "x"});
  auto waiting = std::async(std::launch::async,
                            [&] { return client_.Get("never", {absl::InfiniteDuration()}); });
  absl::SleepFor(absl::Milliseconds(50));
  daemon_.End(SIGKILL);
  EXPECT_THAT(waiting.get(), Fails(StatusCode::kUnavailable, "get: "));
  const Daemon restarted(folder_);
  EXPECT_GT(Put({2}, {.name = "x"}).version(), old.version());
  EXPECT_THAT(Read(old), ElementsAre(1));
}

TEST_P(ClientTest, TheDaemonStopsCleanlyUnderWaitingCalls) {
  const Buffer held = Must(client_.Empty({64 << 20}, DType::kUint8, {device_}));
  auto get = std::async(std::launch::async,
                        [&] { return client_.Get("never", {absl::InfiniteDuration()}); });
  auto empty = std::async(std::launch::async, [&] {
    return client_.Empty({1}, DType::kUint8, {device_, absl::InfiniteDuration()});
  });
  absl::SleepFor(absl::Milliseconds(100));
  EXPECT_EQ(daemon_.End(SIGTERM), 0);
  EXPECT_EQ(get.get().status().code(), StatusCode::kUnavailable);
  EXPECT_EQ(empty.get().status().code(), StatusCode::kUnavailable);
}

TEST_P(ClientTest, ThreadsShareAClient) {
  std::vector<std::future<void>> threads;
  threads.reserve(6);
  for (int32_t thread = 0; thread < 6; ++thread) {
    threads.push_back(std::async(std::launch::async, [this, thread] {
      const std::string name = std::to_string(thread);
      for (int32_t round = 0; round < Rounds(40); ++round) {
        std::vector<int32_t> values(1 + round * 7919 % 600000);
        std::iota(values.begin(), values.end(), thread + round);
        Put(values, {.name = name});
        ASSERT_EQ(Read(Must(client_.Convert(name, {.device = device_}))), values);
        ASSERT_OK(client_.Delete(name));
      }
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  EXPECT_TRUE(Eventually([&] { return Total().reserved_bytes == 0; }));
}

TEST_P(ClientTest, GetOrPutMakesTheNameOnceAndAfterAFailure) {
  using Made = absl::StatusOr<std::variant<Array, KeyedArrays>>;
  EXPECT_THAT(client_.GetOrPut("x", []() -> Made { return absl::DataLossError("no luck"); }),
              Fails(StatusCode::kDataLoss, "no luck"));
  std::atomic<int> calls = 0;
  const auto make = [&]() -> Made {
    ++calls;
    absl::SleepFor(absl::Milliseconds(30));
    return Array(Put({1, 2}));
  };
  const auto call = [&] { return Must(client_.GetOrPut("x", make, {.device = device_})); };
  std::future<Stored> other = std::async(std::launch::async, call);
  EXPECT_THAT(Read(std::get<Buffer>(call())), ElementsAre(1, 2));
  EXPECT_THAT(Read(std::get<Buffer>(other.get())), ElementsAre(1, 2));
  EXPECT_EQ(calls, 1);
}

TEST_P(ClientTest, GetOrPutRefusesBadOptionsBeforeMakeAndNeverWaitsForItself) {
  using Made = absl::StatusOr<std::variant<Array, KeyedArrays>>;
  const auto unused = []() -> Made { return absl::DataLossError("make has run"); };
  EXPECT_THAT(client_.GetOrPut("x", unused, {.device = Device::Cuda(63)}),
              Fails(StatusCode::kUnavailable, "GPU 63"));
  const auto nested = [&]() -> Made { return client_.GetOrPut("x", unused).status(); };
  EXPECT_THAT(client_.GetOrPut("x", nested),
              Fails(StatusCode::kInvalidArgument, "needs that name itself"));
}

TEST_P(ClientTest, GetOrPutRefusesANameThatLacksWhatIsAskedFor) {
  using Made = absl::StatusOr<std::variant<Array, KeyedArrays>>;
  const auto unused = []() -> Made { return absl::DataLossError("make has run"); };
  ASSERT_OK(Must(client_.Zeros({3}, DType::kInt32, {.device = device_})).Publish("x"));
  EXPECT_OK(client_.GetOrPut("x", unused, {.dtype = DType::kInt32, .device = device_}));
  EXPECT_THAT(client_.GetOrPut("x", unused, {.dtype = DType::kInt8}),
              Fails(StatusCode::kInvalidArgument, "is int32, not int8"));
  EXPECT_THAT(client_.GetOrPut("x", unused, {.device = Device::Cuda(63)}),
              Fails(StatusCode::kInvalidArgument, "not cuda:63"));
  EXPECT_THAT(client_.GetOrPut("x", unused, {.durable = true}),
              Fails(StatusCode::kInvalidArgument, "is not durable"));
}

TEST_P(ClientTest, AScaleOnIntegersNeedsADType) {
  const Buffer bytes = Must(client_.Zeros({3}, DType::kUint8, {.device = device_}));
  EXPECT_THAT(client_.Convert(bytes, {.how = {.scale = {1.0 / 255}}}),
              Fails(StatusCode::kInvalidArgument, "name the result's dtype"));
}

TEST_P(ClientTest, AForkedChildUsesItsParentsClientOnTheHost) {
  const Buffer inherited = Must(client_.Zeros({3}, DType::kInt32, {.device = Device::Cpu()}));
  const pid_t child = fork();
  if (child == 0) {
    _exit(client_.Convert(inherited, {.device = Device::Cpu(), .name = "x"}).status().raw_code());
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  ASSERT_EQ(status, 0);
  EXPECT_THAT(Read(Must(client_.Get("x"))), ElementsAre(0, 0, 0));
}

INSTANTIATE_TEST_SUITE_P(, ClientTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "Cpu"; });

}  // namespace
}  // namespace bufsrv::test
