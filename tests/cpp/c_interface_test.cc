// The C interface, against a real daemon. The C++ library is the other party, and the oracle.
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "bufsrv.h"
#include "bufsrv/client.h"
#include "bufsrv/images.h"
#include "tests/cpp/daemon.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

MATCHER(Succeeds, "") {
  *result_listener << bufsrv_last_error();
  return arg == BUFSRV_OK;
}
MATCHER_P2(Gives, code, text, "") {
  *result_listener << bufsrv_last_error();
  return arg == code && std::string(bufsrv_last_error()).find(text) != std::string::npos;
}

// Owns a handle. `&handle` frees it, and is where a function puts the next.
template <typename T, void (*kFree)(T*)>
class Owned {
 public:
  Owned() = default;
  Owned(Owned&& other) noexcept : raw_(std::exchange(other.raw_, nullptr)) {}
  ~Owned() { Free(); }

  void Free() { kFree(std::exchange(raw_, nullptr)); }
  T** operator&() { return Free(), &raw_; }  // NOLINT(google-runtime-operator)
  operator T*() const { return raw_; }       // NOLINT(google-explicit-constructor)

 private:
  T* raw_ = nullptr;
};
using CArray = Owned<bufsrv_array, bufsrv_array_free>;
using CWriter = Owned<bufsrv_writer, bufsrv_writer_free>;
using CReader = Owned<bufsrv_reader, bufsrv_reader_free>;

constexpr DLDataType kDlFloat32 = {kDLFloat, 32, 1};
constexpr DLDataType kDlUint8 = {kDLUInt, 8, 1};

CArray WrapInC(void* data, DLDataType dtype, std::vector<int64_t> shape,
               std::vector<int64_t> strides = {}) {
  const DLTensor tensor = {data,  {kDLCPU, 0},  static_cast<int>(shape.size()),
                           dtype, shape.data(), strides.empty() ? nullptr : strides.data(),
                           0};
  CArray array;
  EXPECT_THAT(bufsrv_wrap(&tensor, &array), Succeeds());
  return array;
}

void SetInC(const bufsrv_array* array, float value) {
  EXPECT_THAT(bufsrv_copy(WrapInC(&value, kDlFloat32, {}), array, nullptr), Succeeds());
}

// With a key, it reads that array of a bundle.
float ReadInC(const bufsrv_array* array, const char* key = nullptr) {
  CArray field;
  if (key != nullptr) {
    EXPECT_THAT(bufsrv_bundle_get(array, key, &field), Succeeds());
  }
  float value = -1;
  EXPECT_THAT(bufsrv_copy(key != nullptr ? field : array, WrapInC(&value, kDlFloat32, {}), nullptr),
              Succeeds());
  return value;
}

// The parameter is whether the buffers are on a GPU.
class CInterfaceTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && !HaveGpu()) return;
    ASSERT_THAT(bufsrv_connect(daemon_.folder().c_str(), &client_), Succeeds());
  }

  CArray Scalar(float value) {
    CArray buffer;
    const bufsrv_put_options options = {
        {device_, 0, false, false, false}, nullptr, nullptr, nullptr};
    EXPECT_THAT(bufsrv_put(client_, WrapInC(&value, kDlFloat32, {}), nullptr, &options, &buffer),
                Succeeds());
    return buffer;
  }
  static CArray Keyed(const char* key, bufsrv_array* array) {
    CArray bundle;
    EXPECT_THAT(bufsrv_wrap_bundle(&key, &array, 1, &bundle), Succeeds());
    return bundle;
  }
  void OpenChannel(int mode) {
    const bufsrv_writer_options options = {mode, 4, device_, BUFSRV_REFUSE_LEFTOVERS};
    ASSERT_THAT(bufsrv_writer_open(client_, "frames", 1024, &options, &writer_), Succeeds());
    ASSERT_THAT(bufsrv_reader_open(client_, "frames", 0, 10, &reader_), Succeeds());
    ASSERT_THAT(bufsrv_wait_readers(writer_, 1, 10), Succeeds());
  }
  bufsrv_status Receive() { return bufsrv_recv(reader_, 10, nullptr, &frame_); }

  Daemon daemon_;
  const char* const device_ = GetParam() ? "cuda:0" : "cpu";
  const Client other_ = Must(Client::Connect({daemon_.folder()}));
  Owned<bufsrv_client, bufsrv_client_free> client_;
  CWriter writer_;
  CReader reader_;
  CArray frame_;
};

TEST_P(CInterfaceTest, PutsAStridedArrayAndDescribesTheBuffer) {
  uint8_t pixels[] = {1, 2, 3, 4, 5, 6};
  const char* const metadata[] = {"step", "7", nullptr};
  const bufsrv_put_options options = {
      {device_, 0, false, true, false}, "float32", metadata, nullptr};
  ASSERT_THAT(
      bufsrv_put(client_, WrapInC(pixels, kDlUint8, {3, 2}, {1, 3}), "x", &options, nullptr),
      Succeeds());

  CArray got;
  DLTensor tensor = {nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0};
  ASSERT_THAT(bufsrv_get(client_, "x", 0, 0, &got), Succeeds());
  ASSERT_THAT(bufsrv_tensor(got, &tensor), Succeeds());
  EXPECT_EQ(tensor.device.device_type, GetParam() ? kDLCUDA : kDLCPU);
  EXPECT_THAT(absl::Span(tensor.shape, tensor.ndim), testing::ElementsAre(3, 2));
  EXPECT_THAT(absl::Span(tensor.strides, tensor.ndim), testing::ElementsAre(2, 1));
  EXPECT_STREQ(bufsrv_array_metadata(got, "step"), "7");
  EXPECT_EQ(bufsrv_array_metadata(got, "other"), nullptr);
  EXPECT_EQ(bufsrv_array_version(got), Must(other_.Get("x")).version());
  EXPECT_TRUE(bufsrv_array_readonly(got));
  EXPECT_THAT(bufsrv_copy(got, got, nullptr), Gives(BUFSRV_INVALID_ARGUMENT, "read-only"));

  CArray again;
  float values[6] = {};
  ASSERT_THAT(bufsrv_wrap(&tensor, &again), Succeeds());
  ASSERT_THAT(bufsrv_copy(again, WrapInC(values, kDlFloat32, {3, 2}), nullptr), Succeeds());
  EXPECT_THAT(values, testing::ElementsAre(1, 4, 2, 5, 3, 6));

  EXPECT_THAT(bufsrv_get(client_, "x", bufsrv_array_version(got), 0.01, &again),
              Gives(BUFSRV_TIMEOUT, "'x'"));
  EXPECT_THAT(bufsrv_delete(client_, "x"), Succeeds());
  EXPECT_THAT(bufsrv_get(client_, "x", 0, 0, &again), Gives(BUFSRV_NOT_FOUND, "'x'"));
}

TEST_P(CInterfaceTest, AManagedTensorKeepsItsMemoryUntilItsDeleterRuns) {
  DLManagedTensor* managed = nullptr;
  ASSERT_THAT(bufsrv_to_dlpack(Scalar(3), &managed), Succeeds());
  client_.Free();
  CArray view;
  ASSERT_THAT(bufsrv_wrap(&managed->dl_tensor, &view), Succeeds());
  EXPECT_EQ(ReadInC(view), 3);
  EXPECT_EQ(Must(other_.GetStats()).total.buffers, 1);
  managed->deleter(managed);
  EXPECT_TRUE(Eventually([&] { return Must(other_.GetStats()).total.buffers == 0; }));
}

TEST_P(CInterfaceTest, FollowsABundle) {
  const bufsrv_field fields[] = {{"weight", "float16", 0, nullptr}, {"bias", "int32", 0, nullptr}};
  const bufsrv_buffer_options options = {device_, 0, false, true, false};
  const auto publish = [&](float value) {
    CArray bundle;
    CArray weight;
    ASSERT_THAT(bufsrv_empty(client_, fields, 2, &options, &bundle), Succeeds());
    ASSERT_THAT(bufsrv_bundle_get(bundle, "weight", &weight), Succeeds());
    SetInC(weight, value);
    ASSERT_THAT(bufsrv_publish(bundle, "model", nullptr, nullptr), Succeeds());
  };
  publish(1);
  CArray follower;
  CArray weight;
  ASSERT_THAT(bufsrv_follow(client_, "model", 0, &follower), Succeeds());
  EXPECT_STREQ(bufsrv_bundle_key(follower, 1), "bias");
  EXPECT_EQ(bufsrv_bundle_key(follower, 2), nullptr);
  EXPECT_THAT(bufsrv_bundle_get(follower, "b", &weight), Gives(BUFSRV_NOT_FOUND, "'b'"));
  EXPECT_THAT(bufsrv_copy(follower, Scalar(0), nullptr), Gives(BUFSRV_INVALID_ARGUMENT, "bundle"));
  ASSERT_THAT(bufsrv_bundle_get(follower, "weight", &weight), Succeeds());

  bool changed = true;
  EXPECT_THAT(bufsrv_refresh(follower, 0, &changed), Succeeds());
  EXPECT_FALSE(changed);
  publish(2);
  EXPECT_EQ(ReadInC(weight), 1);
  EXPECT_THAT(bufsrv_refresh(follower, 0, &changed), Succeeds());
  EXPECT_TRUE(changed);
  EXPECT_EQ(ReadInC(weight), 2);

  EXPECT_THAT(bufsrv_sleep(follower), Succeeds());
  publish(3);
  EXPECT_THAT(bufsrv_wake(follower, BUFSRV_FOREVER), Succeeds());
  EXPECT_EQ(ReadInC(weight), 3);
}

TEST_P(CInterfaceTest, StreamsArraysBundlesAndLoans) {
  OpenChannel(BUFSRV_BROADCAST);
  const char* const metadata[] = {"camera", "left", nullptr};
  const bufsrv_send_options options = {metadata, nullptr};
  const bufsrv_field field = {"depth", "float32", 0, nullptr};
  CArray loan;
  CArray depth;
  ASSERT_THAT(bufsrv_send(writer_, Scalar(1), 10, &options), Succeeds());
  ASSERT_THAT(bufsrv_send(writer_, Keyed("color", Scalar(2)), 10, nullptr), Succeeds());
  ASSERT_THAT(bufsrv_loan(writer_, &field, 1, 10, nullptr, &loan), Succeeds());  // is discarded
  ASSERT_THAT(bufsrv_loan(writer_, &field, 1, 10, nullptr, &loan), Succeeds());
  ASSERT_THAT(bufsrv_bundle_get(loan, "depth", &depth), Succeeds());
  SetInC(depth, 3);
  ASSERT_THAT(bufsrv_loan_publish(loan), Succeeds());
  EXPECT_THAT(bufsrv_loan_publish(loan), Gives(BUFSRV_INVALID_ARGUMENT, "published before"));
  EXPECT_THAT(bufsrv_bundle_get(loan, "depth", &depth), Gives(BUFSRV_INVALID_ARGUMENT, "closed"));
  ASSERT_THAT(bufsrv_writer_close(writer_), Succeeds());

  pollfd ready = {-1, POLLIN, 0};
  ASSERT_THAT(bufsrv_reader_fd(reader_, &ready.fd), Succeeds());
  EXPECT_EQ(poll(&ready, 1, 10'000), 1);
  ASSERT_THAT(Receive(), Succeeds());
  EXPECT_EQ(ReadInC(frame_), 1);
  EXPECT_STREQ(bufsrv_array_metadata(frame_, "camera"), "left");
  EXPECT_THAT(bufsrv_publish(frame_, "x", nullptr, nullptr), Gives(BUFSRV_INVALID_ARGUMENT, "put"));
  ASSERT_THAT(Receive(), Succeeds());
  EXPECT_EQ(ReadInC(frame_, "color"), 2);
  EXPECT_EQ(bufsrv_frame_sequence(frame_), 1);
  ASSERT_THAT(Receive(), Succeeds());
  EXPECT_EQ(ReadInC(frame_, "depth"), 3);
  EXPECT_EQ(Receive(), BUFSRV_END_OF_STREAM);
  EXPECT_EQ(bufsrv_reader_dropped(reader_), 0);
  EXPECT_THAT(bufsrv_reader_close(reader_), Succeeds());
  EXPECT_THAT(Receive(), Gives(BUFSRV_INVALID_ARGUMENT, "closed"));
}

TEST_P(CInterfaceTest, OnlyAnAcknowledgementFinishesAJob) {
  OpenChannel(BUFSRV_QUEUE);
  ASSERT_THAT(bufsrv_send(writer_, Scalar(5), 10, nullptr), Succeeds());
  ASSERT_THAT(bufsrv_writer_close(writer_), Succeeds());
  for (int delivery = 1; delivery <= 20; ++delivery) {
    ASSERT_THAT(Receive(), Succeeds());
    EXPECT_EQ(bufsrv_frame_deliveries(frame_), delivery);
  }
  EXPECT_THAT(Receive(), Gives(BUFSRV_ERROR, "20 times"));
  ASSERT_THAT(Receive(), Succeeds());
  EXPECT_EQ(ReadInC(frame_), 5);
  ASSERT_THAT(bufsrv_acknowledge(frame_), Succeeds());
  EXPECT_THAT(bufsrv_copy(frame_, Scalar(0), nullptr), Gives(BUFSRV_INVALID_ARGUMENT, "closed"));
  EXPECT_EQ(Receive(), BUFSRV_END_OF_STREAM);
}

TEST_P(CInterfaceTest, OnlyTheWritersCloseEndsAStreamWell) {
  OpenChannel(BUFSRV_BROADCAST);
  writer_.Free();
  EXPECT_EQ(Receive(), BUFSRV_WRITER_LOST);

  OpenChannel(BUFSRV_BROADCAST);
  const Reader watcher = Must(other_.OpenReader("frames"));
  bufsrv_client_close(client_);
  EXPECT_THAT(watcher.Recv({absl::Seconds(10)}), Fails(absl::StatusCode::kAborted, ""));
}

TEST_P(CInterfaceTest, FinishingFailsOnceTheClientIsClosed) {
  OpenChannel(BUFSRV_QUEUE);
  ASSERT_THAT(bufsrv_send(writer_, Scalar(5), 10, nullptr), Succeeds());
  ASSERT_THAT(Receive(), Succeeds());
  bufsrv_client_close(client_);
  for (int tries = 0; tries < 2; ++tries) {
    EXPECT_THAT(bufsrv_acknowledge(frame_), Gives(BUFSRV_INVALID_ARGUMENT, "has returned"));
    EXPECT_THAT(bufsrv_writer_close(writer_), Gives(BUFSRV_INVALID_ARGUMENT, "already lost"));
    EXPECT_THAT(bufsrv_reader_close(reader_), Gives(BUFSRV_INVALID_ARGUMENT, "already lost"));
  }
  frame_.Free();
  EXPECT_TRUE(Must(Must(other_.OpenReader("frames")).Recv({absl::Seconds(10)})).redelivered());
}

TEST_P(CInterfaceTest, FinishingFailsOnceTheDaemonHasDied) {
  OpenChannel(BUFSRV_QUEUE);
  ASSERT_THAT(bufsrv_send(writer_, Scalar(5), 10, nullptr), Succeeds());
  ASSERT_THAT(Receive(), Succeeds());
  daemon_.End(SIGKILL);
  ASSERT_EQ(bufsrv_wait_readers(writer_, 2, 10), BUFSRV_UNAVAILABLE);
  EXPECT_EQ(bufsrv_acknowledge(frame_), BUFSRV_UNAVAILABLE);
  EXPECT_EQ(bufsrv_writer_close(writer_), BUFSRV_UNAVAILABLE);
}

TEST_P(CInterfaceTest, FinishingTwiceIsHarmless) {
  OpenChannel(BUFSRV_QUEUE);
  ASSERT_THAT(bufsrv_send(writer_, Scalar(5), 10, nullptr), Succeeds());
  ASSERT_THAT(Receive(), Succeeds());
  for (int tries = 0; tries < 2; ++tries) {
    EXPECT_THAT(bufsrv_writer_close(writer_), Succeeds());
    EXPECT_THAT(bufsrv_reader_close(reader_), Succeeds());
    EXPECT_THAT(bufsrv_acknowledge(frame_), Succeeds());
    bufsrv_client_close(client_);
  }
}

TEST_P(CInterfaceTest, AForkedChildCannotFinishItsParentsWork) {
  OpenChannel(BUFSRV_QUEUE);
  ASSERT_THAT(bufsrv_send(writer_, Scalar(5), 10, nullptr), Succeeds());
  ASSERT_THAT(Receive(), Succeeds());
  const pid_t child = fork();
  if (child == 0) {
    const bool is_refused = bufsrv_acknowledge(frame_) == BUFSRV_UNAVAILABLE &&
                            bufsrv_writer_close(writer_) == BUFSRV_UNAVAILABLE &&
                            bufsrv_reader_close(reader_) == BUFSRV_UNAVAILABLE;
    frame_.Free(), writer_.Free(), reader_.Free(), client_.Free();
    _exit(is_refused ? 0 : 1);
  }
  int outcome = -1;
  waitpid(child, &outcome, 0);
  EXPECT_EQ(outcome, 0);
  EXPECT_THAT(bufsrv_acknowledge(frame_), Succeeds());
  EXPECT_THAT(bufsrv_writer_close(writer_), Succeeds());
  EXPECT_EQ(Receive(), BUFSRV_END_OF_STREAM);
}

TEST_P(CInterfaceTest, ServesAndCalls) {
  // Doubles an array in place, gives a bundle's "x", and counts its calls.
  const bufsrv_function function = [](void* calls, bufsrv_array* request, bufsrv_array** reply) {
    ++*static_cast<int*>(calls);
    const double two = 2;
    const bufsrv_copy_options doubling = {{&two, 1}, {}, nullptr, false, nullptr};
    *reply = request;
    const bufsrv_status status = bufsrv_bundle_key(request, 0) != nullptr
                                     ? bufsrv_bundle_get(request, "x", reply)
                                     : bufsrv_copy(request, request, &doubling);
    return status == BUFSRV_OK ? nullptr : bufsrv_last_error();
  };
  int calls = 0;
  std::jthread server([&] {
    const bufsrv_serve_options options = {8, 0, device_};
    EXPECT_THAT(bufsrv_serve(client_, "f", function, &calls, &options), Succeeds());
  });
  Owned<bufsrv_stub, bufsrv_stub_free> stub;
  CArray reply;
  EXPECT_THAT(bufsrv_stub_open(client_, "f", &stub), Succeeds());
  EXPECT_THAT(bufsrv_call(stub, Scalar(4), 30, &reply), Succeeds());
  EXPECT_EQ(ReadInC(reply), 8);
  EXPECT_THAT(bufsrv_call(stub, Keyed("x", Scalar(5)), 30, &reply), Succeeds());
  EXPECT_EQ(ReadInC(reply), 5);
  EXPECT_THAT(bufsrv_call(stub, Keyed("y", Scalar(5)), 30, &reply),
              Gives(BUFSRV_REMOTE_ERROR, "no key 'x'"));
  bufsrv_client_close(client_);
  server.join();
  EXPECT_EQ(calls, 3);
}

TEST_P(CInterfaceTest, EveryOptionOfCopyAndResizeMeansWhatItDoesInCpp) {
  std::mt19937 random(41);  // NOLINT(bugprone-random-generator-seed)
  const auto pick = [&](int count) { return static_cast<int>(random() % count); };
  const auto wrap = [](void* data, DType dtype, const Dims& shape) {
    return Must(Array::Wrap(data, Must(Layout::Contiguous(dtype, shape)), Device::Cpu()));
  };
  std::vector<uint8_t> pixels(12 * 20 * 3);
  for (uint8_t& value : pixels) value = random();
  const Dims shape = {1, 3, 5, 7};
  const bufsrv_field field = {nullptr, "float32", 4, shape.data()};
  const bufsrv_buffer_options place = {device_, 0, false, false, false};
  CArray out;
  ASSERT_THAT(bufsrv_empty(client_, &field, 1, &place, &out), Succeeds());
  const Buffer oracle =
      Must(other_.Empty(shape, DType::kFloat32, {.device = Must(Device::Parse(device_))}));

  for (int round = 0; round < Rounds(100); ++round) {
    SCOPED_TRACE(round);
    const std::vector<double> numbers = {pick(9) / 7.0, pick(9) / 3.0, pick(9) / 5.0};
    const auto some = [&] { return bufsrv_numbers{numbers.data(), pick(2) == 0 ? 1U : 3U}; };
    const auto list = [](bufsrv_numbers n) { return std::vector(n.values, n.values + n.count); };
    float box[] = {2, 2, 18, 10.0F + static_cast<float>(pick(3))};
    const CArray boxes = WrapInC(box, kDlFloat32, {1, 4});
    const bufsrv_resize_options c = {pick(3),      pick(3),      pick(3), pick(2) == 0,
                                     pick(2) == 0, pick(2) == 0, some(),  some(),
                                     some(),       boxes,        nullptr, nullptr};
    const std::vector<int64_t> size =
        c.format == BUFSRV_NV12 ? std::vector<int64_t>{18, 20} : std::vector<int64_t>{12, 20, 3};
    const CArray source = WrapInC(pixels.data(), kDlUint8, size);
    const bufsrv_image image = {source, nullptr};
    ASSERT_THAT(bufsrv_resize(&image, 1, out, &c), Succeeds());
    const Resizing cpp = {.format = c.format == BUFSRV_NV12  ? PixelFormat::kNv12
                                    : c.format == BUFSRV_BGR ? PixelFormat::kBgr
                                                             : PixelFormat::kRgb,
                          .filter = c.filter == BUFSRV_NEAREST   ? Filter::kNearest
                                    : c.filter == BUFSRV_BICUBIC ? Filter::kBicubic
                                                                 : Filter::kBilinear,
                          .antialias = !c.no_antialias,
                          .fit = c.fit == BUFSRV_COVER     ? Fit::kCover
                                 : c.fit == BUFSRV_CONTAIN ? Fit::kContain
                                                           : Fit::kStretch,
                          .matrix = c.bt601 ? ColorMatrix::kBt601 : ColorMatrix::kBt709,
                          .full_range = c.full_range,
                          .fill = list(c.fill),
                          .scale = list(c.scale),
                          .offset = list(c.offset)};
    ASSERT_OK(Resize({wrap(pixels.data(), DType::kUint8, Dims(size.begin(), size.end()))}, oracle,
                     cpp, {wrap(box, DType::kFloat32, {1, 4})}));

    const int axis = 1;
    const bufsrv_copy_options how = {some(), some(), &axis, pick(2) == 0, nullptr};
    std::vector<int16_t> got(3 * 5 * 7);
    std::vector<int16_t> expected(got.size(), -1);
    ASSERT_THAT(bufsrv_copy(out, WrapInC(got.data(), {kDLInt, 16, 1}, {1, 3, 5, 7}), &how),
                Succeeds());
    ASSERT_OK(Copy(oracle, wrap(expected.data(), DType::kInt16, shape),
                   {list(how.scale), list(how.offset), axis,
                    how.nearest ? Rounding::kNearestEven : Rounding::kTruncate}));
    ASSERT_EQ(got, expected);
  }
}

TEST_P(CInterfaceTest, AProgramThatGoesOnAfterAFailureGetsErrors) {
  const auto refuses = [](const char* text) { return Gives(BUFSRV_INVALID_ARGUMENT, text); };
  auto* array = reinterpret_cast<bufsrv_array*>(&daemon_);
  EXPECT_THAT(bufsrv_get(nullptr, "x", 0, 0, &array), refuses("bufsrv_get: `client` is NULL"));
  EXPECT_EQ(array, nullptr);
  EXPECT_THAT(bufsrv_get(client_, "x", 0, NAN, &array), refuses("NaN"));
  EXPECT_THAT(bufsrv_copy(array, array, nullptr), refuses("`src` is NULL"));
  EXPECT_THAT(bufsrv_acknowledge(Scalar(1)), refuses("did not give"));
  EXPECT_THAT(bufsrv_loan_publish(Scalar(1)), refuses("not a loan"));
  EXPECT_THAT(bufsrv_refresh(Scalar(1), 0, nullptr), refuses("not a follower"));
  EXPECT_EQ(bufsrv_array_metadata(array, "x"), nullptr);
  EXPECT_EQ(bufsrv_bundle_key(array, 0), nullptr);

  const int64_t size = int64_t{1} << 40;
  const auto allocate = [&](const bufsrv_field& field) {
    const bufsrv_buffer_options options = {device_, 0, false, false, false};
    return bufsrv_empty(client_, &field, 1, &options, &array);
  };
  EXPECT_THAT(allocate({nullptr, "float", 1, &size}), refuses("'float' is not supported"));
  EXPECT_THAT(allocate({nullptr, "uint8", 0, &size}), refuses("`ndim`"));
  EXPECT_THAT(allocate({nullptr, "uint8", 1, &size}), Gives(BUFSRV_OUT_OF_MEMORY, "limit"));
  const char* const odd[] = {"key", nullptr};
  EXPECT_THAT(bufsrv_publish(Scalar(1), "x", odd, nullptr), refuses("'key' has no value"));
  const bufsrv_writer_options mode = {3, 0, nullptr, 0};
  EXPECT_THAT(bufsrv_writer_open(client_, "c", 8, &mode, &writer_), refuses("`mode` is 3"));
  EXPECT_THAT(bufsrv_connect((daemon_.folder() + "/none").c_str(), &client_),
              Gives(BUFSRV_UNAVAILABLE, "none"));
  EXPECT_STREQ(bufsrv_version(), BUFSRV_VERSION);
}

INSTANTIATE_TEST_SUITE_P(, CInterfaceTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "OnHost"; });

}  // namespace
}  // namespace bufsrv::test
