// The C interface beside the C++ library. Both do the same work in one process, in alternating
// rounds, and a figure is the median round's time for one call. The target is 1.05 times C++'s.
//
//   bufsrv run -- c_interface cpu|cuda
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <thread>
#include <vector>

#include "bench/must.h"
#include "bufsrv.h"
#include "bufsrv/client.h"
#include "bufsrv/images.h"

namespace bufsrv::bench {
namespace {

using bench::Must;
void Must(bufsrv_status status) {
  if (status != BUFSRV_OK) Must(absl::UnknownError(bufsrv_last_error()));
}

double MicrosEach(const std::function<void()>& work, int calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) work();
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
  return taken.count() / calls;
}

void Compare(const std::string& name, const std::function<void()>& in_cpp,
             const std::function<void()>& in_c) {
  constexpr int kRounds = 201;
  MicrosEach(in_c, 20);
  MicrosEach(in_cpp, 20);
  const int calls = 1 + static_cast<int>(2000 / MicrosEach(in_cpp, 20));
  std::vector<double> cpp(kRounds);
  std::vector<double> c(kRounds);
  for (int round = 0; round < kRounds; ++round) {
    cpp[round] = MicrosEach(in_cpp, calls);
    c[round] = MicrosEach(in_c, calls);
  }
  std::ranges::sort(cpp);
  std::ranges::sort(c);
  const double ratio = c[kRounds / 2] / cpp[kRounds / 2];
  std::printf("%-32s %10.2f %10.2f %7.3f%s\n", name.c_str(), cpp[kRounds / 2], c[kRounds / 2],
              ratio, ratio > 1.05 ? "  MISSED" : "");
}

// Each side has its own arrays and channel. Handles last until the process ends.
void CompareAt(const Client& cpp, const bufsrv_client* c, const char* device, int64_t height,
               int64_t width) {
  const std::string size = std::to_string(width) + "x" + std::to_string(height);
  const Device place = Must(Device::Parse(device));
  const auto make = [&](const Dims& shape, DType dtype) {
    const bufsrv_field field = {nullptr, DTypeName(dtype), static_cast<int>(shape.size()),
                                shape.data()};
    const bufsrv_buffer_options options = {device, 0, false, false, false};
    bufsrv_array* handle = nullptr;
    Must(bufsrv_empty(c, &field, 1, &options, &handle));
    return std::pair(Must(cpp.Empty(shape, dtype, {.device = place})), handle);
  };
  const auto image = make({height, width, 3}, DType::kUint8);
  const auto floats = make({height, width, 3}, DType::kFloat32);
  const auto half = make({1, 3, height / 2, width / 2}, DType::kFloat16);
  bufsrv_array* result = nullptr;
  const auto drop = [&](bufsrv_status status) { Must(status), bufsrv_array_free(result); };

  const double scale = 1.0 / 255;
  const bufsrv_copy_options scaling = {{&scale, 1}, {}, nullptr, false, nullptr};
  Compare(
      "copy " + size, [&] { Must(Copy(image.first, floats.first, {.scale = {scale}})); },
      [&] { Must(bufsrv_copy(image.second, floats.second, &scaling)); });
  const bufsrv_image source = {image.second, nullptr};
  Compare(
      "resize " + size, [&] { Must(Resize({image.first}, half.first)); },
      [&] { Must(bufsrv_resize(&source, 1, half.second, nullptr)); });
  Compare(
      "put " + size, [&] { Must(cpp.Put(image.first, {.name = "cpp"})); },
      [&] { drop(bufsrv_put(c, image.second, "c", nullptr, &result)); });
  Compare(
      "get " + size, [&] { Must(cpp.Get("cpp")); },
      [&] { drop(bufsrv_get(c, "c", 0, 0, &result)); });

  const int64_t bytes = image.first.nbytes();
  const Writer writer = Must(cpp.OpenWriter("cpp" + size, bytes, {.device = place}));
  const Reader reader = Must(cpp.OpenReader("cpp" + size));
  const bufsrv_writer_options channel = {BUFSRV_BROADCAST, 0, device, 0};
  bufsrv_writer* c_writer = nullptr;
  bufsrv_reader* c_reader = nullptr;
  Must(bufsrv_writer_open(c, ("c" + size).c_str(), bytes, &channel, &c_writer));
  Must(bufsrv_reader_open(c, ("c" + size).c_str(), 0, 10, &c_reader));
  Compare(
      "send and recv " + size, [&] { Must(writer.Send(image.first)), Must(reader.Recv()); },
      [&] {
        Must(bufsrv_send(c_writer, image.second, BUFSRV_FOREVER, nullptr));
        drop(bufsrv_recv(c_reader, BUFSRV_FOREVER, nullptr, &result));
      });
  bufsrv_writer_free(c_writer);
  bufsrv_reader_free(c_reader);

  const Stub stub = Must(cpp.MakeStub("cpp echo"));
  bufsrv_stub* c_stub = nullptr;
  Must(bufsrv_stub_open(c, "c echo", &c_stub));
  Compare(
      "call " + size, [&] { Must(stub.Call(Array(image.first))); },
      [&] { drop(bufsrv_call(c_stub, image.second, BUFSRV_FOREVER, &result)); });
}

void Run(const char* device) {
  const Client cpp = Must(Client::Connect());
  bufsrv_client* c = nullptr;
  Must(bufsrv_connect(nullptr, &c));
  const std::jthread cpp_server(
      [&] { Must(cpp.Serve("cpp echo", [](const Arrays& request) { return request; })); });
  const std::jthread c_server([&] {
    const auto echo = [](void*, bufsrv_array* request, bufsrv_array** reply) -> const char* {
      *reply = request;
      return nullptr;
    };
    Must(bufsrv_serve(c, "c echo", echo, nullptr, nullptr));
  });
  std::printf("%-32s %10s %10s %7s\n", device, "C++, us", "C, us", "ratio");
  CompareAt(cpp, c, device, 8, 8);
  CompareAt(cpp, c, device, 224, 224);
  CompareAt(cpp, c, device, 1080, 1920);
  cpp.Close();
  bufsrv_client_close(c);
}

}  // namespace
}  // namespace bufsrv::bench

int main(int argc, char** argv) { bufsrv::bench::Run(argc > 1 ? argv[1] : "cuda"); }
