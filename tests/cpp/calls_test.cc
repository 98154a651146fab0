// Stubs and replicas from C++, against a real daemon.
#include <future>
#include <thread>

#include "bufsrv/client.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

// The parameter is whether the arrays are on a GPU.
class CallsTest : public testing::TestWithParam<bool> {
 protected:
  using Code = absl::StatusCode;
  using Values = std::vector<int32_t>;

  void SetUp() override { GetParam() && HaveGpu(); }
  void TearDown() override {
    server_.Close();
    EXPECT_OK(served_.valid() ? served_.get() : absl::OkStatus());
  }

  static Array Over(Values& values, absl::Span<const int64_t> shape) {
    return Must(
        Array::Wrap(values.data(), Must(Layout::Contiguous(DType::kInt32, shape)), Device::Cpu()));
  }
  static Values ValuesOf(const Array& array) {
    Values values(array.layout().elements());
    EXPECT_OK(Copy(array, Over(values, array.shape())));
    return values;
  }
  Array Make(Values values) const {
    return Must(client_.Put(Over(values, {std::ssize(values)}), {.device = device_}));
  }
  // Makes the calls at once, and returns each one's reply.
  std::vector<absl::StatusOr<Arrays>> CallTogether(const std::vector<Arrays>& requests) const {
    std::vector<absl::StatusOr<Arrays>> replies(requests.size());
    std::vector<std::jthread> threads;
    threads.reserve(requests.size());
    for (size_t index = 0; index < requests.size(); ++index) {
      threads.emplace_back([&, index] { replies[index] = stub_.Call(requests[index]); });
    }
    threads.clear();
    return replies;
  }

  Daemon daemon_;
  const Client client_ = Must(Client::Connect({daemon_.folder()}));
  const Client server_ = Must(Client::Connect({daemon_.folder()}));
  const Stub stub_ = Must(client_.MakeStub("f"));
  const Device device_ = GetParam() ? Device::Cuda(0) : Device::Cpu();
  std::future<absl::Status> served_;
};

TEST_P(CallsTest, ARepeatedKeyIsRefusedInARequestAndInAReply) {
  const Arrays twice = KeyedArrays{{"a", Make({1})}, {"b", Make({2})}, {"a", Make({3})}};
  served_ = std::async([this, twice] {
    return server_.Serve("f", [&](const Arrays& /*request*/) { return Arrays(twice); });
  });
  EXPECT_THAT(stub_.Call(twice), Fails(Code::kInvalidArgument, "'a' comes twice"));
  EXPECT_THAT(stub_.Call(Make({1})), Fails(Code::kUnknown, "'a' comes twice"));
}

TEST_P(CallsTest, ABatchIsStackedAndItsResultIsSplit) {
  const auto twice = [this](const Arrays& request) -> absl::StatusOr<Arrays> {
    const auto& batch = std::get<Array>(request);
    EXPECT_EQ(batch.shape(), (Dims{3, 2}));
    EXPECT_EQ(batch.device(), device_);
    EXPECT_OK(Copy(batch, batch, {.scale = {2}}));
    return KeyedArrays{{"twice", batch}, {"last", Must(batch.Index({Ellipsis{}, -1}))}};
  };
  served_ = std::async([=, this] {
    return server_.Serve("f", twice,
                         {.max_batch = 3, .max_wait = absl::Minutes(1), .device = device_});
  });
  const auto replies = CallTogether({Make({0, 1}), Make({10, 11}), Make({20, 21})});
  for (int call = 0; call < 3; ++call) {
    const auto reply = std::get<KeyedArrays>(Must(replies[call]));
    ASSERT_EQ(reply.size(), 2);
    EXPECT_EQ(reply[0].first, "twice");
    EXPECT_EQ(reply[0].second.device(), device_);
    EXPECT_EQ(ValuesOf(reply[0].second), (Values{20 * call, 20 * call + 2}));
    EXPECT_EQ(ValuesOf(reply[1].second), Values{20 * call + 2});
  }
}

TEST_P(CallsTest, AListHasAReplyOrAFailureForEachCall) {
  const auto unless_empty = [](absl::Span<const Arrays> requests) {
    EXPECT_EQ(requests.size(), 3);
    std::vector<absl::StatusOr<Arrays>> replies(requests.begin(), requests.end());
    for (absl::StatusOr<Arrays>& reply : replies) {
      if (std::get<Array>(*reply).nbytes() == 0) reply = absl::OutOfRangeError("it is empty");
    }
    return replies;
  };
  served_ = std::async([=, this] {
    return server_.ServeLists("f", unless_empty, {.max_batch = 3, .max_wait = absl::Minutes(1)});
  });
  const Values large(1 << 20, 7);
  const auto replies = CallTogether({Make({1}), Make({}), Make(large)});
  EXPECT_EQ(ValuesOf(std::get<Array>(Must(replies[0]))), Values{1});
  EXPECT_THAT(replies[1], Fails(Code::kUnknown, "OUT_OF_RANGE: it is empty"));
  EXPECT_EQ(ValuesOf(std::get<Array>(Must(replies[2]))), large);
}

TEST_P(CallsTest, AnExceptionIsADeathAndTheCallGoesToTheNextReplica) {
  EXPECT_THAT(stub_.Call(Make({1}), absl::Milliseconds(10)),
              Fails(Code::kDeadlineExceeded, "no process serves"));
  auto reply = std::async([this] { return stub_.Call(Make({5})); });
  const auto fail = [](const Arrays&) -> absl::StatusOr<Arrays> { throw std::runtime_error(""); };
  EXPECT_THROW(server_.Serve("f", fail).IgnoreError(), std::runtime_error);
  served_ =
      std::async([this] { return server_.Serve("f", [](const Arrays& same) { return same; }); });
  EXPECT_EQ(ValuesOf(std::get<Array>(Must(reply.get()))), Values{5});
}

INSTANTIATE_TEST_SUITE_P(, CallsTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "OnHost"; });

}  // namespace
}  // namespace bufsrv::test
