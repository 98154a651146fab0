// Shares an array from C++, and has the daemon convert it. The address is $BUFSRV_ADDRESS.
#include <bufsrv/client.h>

#include <array>
#include <iostream>

namespace {

using bufsrv::DType;

absl::Status Run() {
  const absl::StatusOr<bufsrv::Client> client = bufsrv::Client::Connect();
  if (!client.ok()) return client.status();

  const std::array<uint8_t, 6> pixels = {0, 51, 102, 153, 204, 255};
  const auto layout = bufsrv::Layout::Contiguous(DType::kUint8, {2, 3});
  if (!layout.ok()) return layout.status();
  const auto array = bufsrv::Array::Wrap(pixels.data(), *layout, bufsrv::Device::Cpu());
  if (!array.ok()) return array.status();

  const auto stored = client->Put(*array, {.name = "pixels"});
  if (!stored.ok()) return stored.status();
  const auto scaled = client->Convert(
      *stored, {.dtype = DType::kFloat32, .name = "scaled", .how = {.scale = {1.0 / 255}}});
  if (!scaled.ok()) return scaled.status();

  std::cout << scaled->name() << " is at " << scaled->data() << " on "
            << scaled->device().ToString() << "\n";
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
