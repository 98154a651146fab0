// Read-only buffers and followers from C++, against a real daemon.
#include "bufsrv/client.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

// The parameter is whether the buffers are on a GPU.
class FollowerTest : public testing::TestWithParam<bool> {
 protected:
  using Code = absl::StatusCode;

  void SetUp() override { GetParam() && HaveGpu(); }

  static Array Scalar(int32_t& value) {
    return Must(Array::Wrap(&value, Must(Layout::Contiguous(DType::kInt32, {})), Device::Cpu()));
  }
  static int32_t ValueOf(const Array& array) {
    int32_t value = 0;
    EXPECT_OK(Copy(array, Scalar(value)));
    return value;
  }
  uint64_t Put(const std::string& key, int32_t value) {
    const PutOptions options = {.name = "model",
                                .device = device_,
                                .metadata = {{"value", std::to_string(value)}},
                                .readonly = true,
                                .evictable = true};
    return Must(client_.Put(KeyedArrays{{key, Scalar(value)}}, options)).version();
  }

  Daemon daemon_;
  const Client client_ = Must(Client::Connect({daemon_.folder()}));
  const Device device_ = GetParam() ? Device::Cuda(0) : Device::Cpu();
};

TEST_P(FollowerTest, ItsMakerFillsAReadOnlyBufferUntilItIsPublished) {
  Buffer buffer = Must(client_.Empty({}, DType::kInt32, {.device = device_, .readonly = true}));
  const Buffer view = Must(buffer.Reshape({1}));
  int32_t value = 5;
  EXPECT_FALSE(view.readonly());
  ASSERT_OK(Copy(Scalar(value), view));
  ASSERT_OK(buffer.Publish("x"));
  EXPECT_TRUE(view.readonly());
  EXPECT_THAT(Copy(Scalar(value), view), Fails(Code::kInvalidArgument, "read-only"));
  EXPECT_THAT(client_.Copy(buffer, "x"), Fails(Code::kInvalidArgument, "read-only"));
  EXPECT_THAT(buffer.Refresh(), Fails(Code::kInvalidArgument, "not a follower"));
  EXPECT_EQ(ValueOf(Must(client_.Get("x"))), 5);
}

TEST_P(FollowerTest, ItsViewsSeeEachVersionAtOneAddress) {
  Put("w", 1);
  Bundle live = std::get<Bundle>(Must(client_.Follow("model")));
  const Buffer weight = Must(live.Get("w"));
  const void* const address = weight.data();
  EXPECT_FALSE(Must(live.Refresh()));

  const uint64_t second = Put("w", 2);
  EXPECT_EQ(ValueOf(weight), 1);
  EXPECT_TRUE(Must(live.Refresh()));
  EXPECT_EQ(ValueOf(weight), 2);
  EXPECT_EQ(weight.version(), second);
  EXPECT_EQ(live.metadata().at("value"), "2");

  Put("other", 3);
  EXPECT_THAT(live.Refresh(), Fails(Code::kInvalidArgument, "it has no 'w'"));
  EXPECT_EQ(ValueOf(weight), 2);

  ASSERT_OK(live.Sleep());
  EXPECT_THAT(weight.CheckUsable(), Fails(Code::kInvalidArgument, "asleep"));
  Put("w", 4);
  ASSERT_OK(client_.Evict("model"));
  EXPECT_EQ(Must(client_.List()).front().resident, !device_.is_gpu());
  ASSERT_OK(live.Wake());
  EXPECT_EQ(ValueOf(weight), 4);
  EXPECT_EQ(weight.data(), address);
  EXPECT_THAT(client_.Evict("model"), Fails(Code::kInvalidArgument, "held by pid"));
}

TEST_P(FollowerTest, GetOrPutGivesNothingWritableInPlaceOfAReadOnlyOne) {
  int32_t value = 1;
  const auto make = [&] { return Scalar(value); };
  ASSERT_OK(client_.GetOrPut("x", make, {.device = device_}));
  EXPECT_THAT(client_.GetOrPut("x", make, {.readonly = true}),
              Fails(Code::kInvalidArgument, "is writable"));
}

INSTANTIATE_TEST_SUITE_P(, FollowerTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "OnHost"; });

}  // namespace
}  // namespace bufsrv::test
