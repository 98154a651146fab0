// Bundles, load and durable buffers from C++, against a real daemon.
#include <csignal>
#include <fstream>

#include "bufsrv/client.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

Array Wrap(std::vector<int32_t>& values) {
  return Must(Array::Wrap(
      values.data(), Must(Layout::Contiguous(DType::kInt32, {std::ssize(values)})), Device::Cpu()));
}

std::vector<int32_t> Read(const Bundle& bundle, const std::string& key) {
  const Buffer buffer = Must(bundle.Get(key));
  std::vector<int32_t> values(buffer.layout().elements());
  EXPECT_OK(Copy(buffer, Wrap(values)));
  return values;
}

class BundleTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { GetParam() && HaveGpu(); }

  void Crash() {
    const pid_t before = daemon_.ServerPid();
    ASSERT_GT(before, 0);
    kill(before, SIGKILL);
    ASSERT_TRUE(Eventually([&] { return daemon_.ServerPid() != before; }));
  }

  Daemon daemon_;
  const Client client_ = Must(Client::Connect({daemon_.folder()}));
  const Device device_ = GetParam() ? Device::Cuda(0) : Device::Cpu();
};

TEST_P(BundleTest, IsPutSharedAndGotByItsOwnCalls) {
  std::vector<int32_t> first = {1, 2};
  std::vector<int32_t> second = {3};
  const Bundle made =
      Must(client_.Put({{"a", Wrap(first)}, {"b", Wrap(second)}, {"tied", Wrap(first)}},
                       {.name = "w", .device = device_}));
  const std::string reference = Must(made.Share());
  for (const Bundle& bundle : {Must(client_.GetBundle("w")), Must(Bundle::Open(reference))}) {
    EXPECT_EQ(bundle.version(), made.version());
    EXPECT_THAT(Read(bundle, "tied"), ElementsAre(1, 2));
    EXPECT_THAT(Read(bundle, "b"), ElementsAre(3));
    EXPECT_EQ(Must(bundle.Get("a")).data(), Must(bundle.Get("tied")).data());
  }
  ASSERT_OK(Must(made.Get("b")).Publish("one"));
  EXPECT_THAT(client_.Get("w"), Fails(StatusCode::kInvalidArgument, "'w': it is a bundle"));
  EXPECT_THAT(client_.GetBundle("one"), Fails(StatusCode::kInvalidArgument, "not a bundle"));
  EXPECT_THAT(Buffer::Open(reference), Fails(StatusCode::kInvalidArgument, "Bundle::Open"));
  EXPECT_THAT(client_.Put({{"a", Wrap(first)}, {"a", Wrap(second)}}),
              Fails(StatusCode::kInvalidArgument, "'a' comes twice"));
}

TEST_P(BundleTest, WhatIsLoadedAsDurableOutlivesACrash) {
  const std::string path = daemon_.folder() + "/model.safetensors";
  const std::string header = R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})";
  std::ofstream(path) << static_cast<char>(header.size()) << std::string(7, '\0') << header
                      << "\5\6";
  const LoadOptions options = {.device = device_, .durable = true};
  const Bundle loaded = std::get<Bundle>(Must(client_.Load(path, "w", options)));
  Bundle zeros = Must(client_.Zeros({{"z", {1}, DType::kInt32}}, {.device = device_}));
  ASSERT_OK(zeros.Publish("plain"));
  EXPECT_THAT(Read(Must(client_.GetBundle("plain")), "z"), ElementsAre(0));

  Crash();
  const Bundle again = std::get<Bundle>(Must(client_.Load(path, "w", options)));
  EXPECT_EQ(again.version(), loaded.version());
  EXPECT_TRUE(again.readonly());
  EXPECT_THAT(Read(again, "a"), ElementsAre(5, 6));
  EXPECT_THAT(Read(loaded, "a"), ElementsAre(5, 6));
  EXPECT_THAT(client_.GetEither("plain"), Fails(StatusCode::kNotFound, "nothing is named"));
}

INSTANTIATE_TEST_SUITE_P(, BundleTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "Cpu"; });

}  // namespace
}  // namespace bufsrv::test
