// The first stage of examples/video.py: films a white square that moves a pixel a frame.
// The address is $BUFSRV_ADDRESS.
#include <bufsrv/client.h>

#include <algorithm>
#include <iostream>
#include <vector>

namespace {

constexpr int64_t kFrames = 300;
constexpr int64_t kHeight = 360;
constexpr int64_t kWidth = 640;
constexpr int64_t kSide = 32;

void Draw(int64_t left, std::vector<uint8_t>& pixels) {
  std::fill(pixels.begin(), pixels.end(), 0);
  for (int64_t row = 0; row < kSide; ++row) {
    std::fill_n(pixels.begin() + (row * kWidth + left) * 3, kSide * 3, 255);
  }
}

absl::Status Film() {
  const absl::StatusOr<bufsrv::Client> client = bufsrv::Client::Connect();
  if (!client.ok()) return client.status();

  std::vector<uint8_t> pixels(kHeight * kWidth * 3);
  const auto layout = bufsrv::Layout::Contiguous(bufsrv::DType::kUint8, {kHeight, kWidth, 3});
  if (!layout.ok()) return layout.status();
  const auto image = bufsrv::Array::Wrap(pixels.data(), *layout, bufsrv::Device::Cpu());
  if (!image.ok()) return image.status();

  const absl::StatusOr<bufsrv::Writer> writer = client->OpenWriter("camera", image->nbytes());
  if (!writer.ok()) return writer.status();
  for (int64_t number = 0; number < kFrames; ++number) {
    Draw(number, pixels);
    absl::Status sent = writer->Send(*image, {.metadata = {{"number", std::to_string(number)}}});
    if (!sent.ok()) {
      writer->Abort().IgnoreError();  // so that readers do not take this for the end of the film
      return sent;
    }
  }
  return writer->Close();
}

}  // namespace

int main() {
  const absl::Status status = Film();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
