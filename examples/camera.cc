// A camera of examples/video.py, in NV12: films a magenta card that moves a pixel a frame, and
// shows the last digit of the frame's number. The address is $BUFSRV_ADDRESS.
#include <bufsrv/client.h>

#include <array>
#include <iostream>
#include <string>
#include <vector>

namespace {

constexpr int64_t kFrames = 300;
constexpr int64_t kHeight = 360;
constexpr int64_t kWidth = 640;
constexpr int64_t kRows = kHeight * 3 / 2;  // of luma, and then of chroma
constexpr int64_t kTop = 150;
constexpr int64_t kCell = 8;  // The card is 5 x 7 cells: a digit of 3 x 5, and a border.

// An octal digit is a row of three cells.
constexpr std::array kFont = {075557, 026227, 071747, 071717, 055711,
                              074717, 074757, 071111, 075757, 075717};

struct Color {
  uint8_t y, u, v;  // BT.709, limited range
};
constexpr Color kWhite = {235, 128, 128};
constexpr Color kMagenta = {78, 214, 230};

Color ColorAt(int64_t row, int64_t column, int64_t number) {
  const int64_t down = row - kTop;
  const int64_t across = column - number;
  if (down < 0 || down >= 7 * kCell || across < 0 || across >= 5 * kCell) {
    return {static_cast<uint8_t>((row / 40 + column / 40) % 2 == 0 ? 90 : 130), 140, 118};
  }
  const int64_t y = down / kCell - 1;
  const int64_t x = across / kCell - 1;
  if (y < 0 || y >= 5 || x < 0 || x >= 3) return kMagenta;
  return (kFont[number % 10] >> (14 - 3 * y - x) & 1) != 0 ? kWhite : kMagenta;
}

void Draw(int64_t number, std::vector<uint8_t>& pixels) {
  for (int64_t row = 0; row < kHeight; ++row) {
    for (int64_t column = 0; column < kWidth; ++column) {
      const Color color = ColorAt(row, column, number);
      pixels[row * kWidth + column] = color.y;
      if (row % 2 != 0 || column % 2 != 0) continue;
      const int64_t chroma = (kHeight + row / 2) * kWidth + column;
      pixels[chroma] = color.u;
      pixels[chroma + 1] = color.v;
    }
  }
}

// The truth, for the pipeline to check its models against.
std::string BoxOfCard(int64_t number) {
  return std::to_string(number) + " " + std::to_string(kTop) + " " +
         std::to_string(number + 5 * kCell) + " " + std::to_string(kTop + 7 * kCell);
}

absl::Status Film() {
  const absl::StatusOr<bufsrv::Client> client = bufsrv::Client::Connect();
  if (!client.ok()) return client.status();

  std::vector<uint8_t> pixels(kRows * kWidth);
  const auto layout = bufsrv::Layout::Contiguous(bufsrv::DType::kUint8, {kRows, kWidth});
  if (!layout.ok()) return layout.status();
  const auto image = bufsrv::Array::Wrap(pixels.data(), *layout, bufsrv::Device::Cpu());
  if (!image.ok()) return image.status();

  const absl::StatusOr<bufsrv::Writer> writer = client->OpenWriter("camera", image->nbytes());
  if (!writer.ok()) return writer.status();
  for (int64_t number = 0; number < kFrames; ++number) {
    Draw(number, pixels);
    absl::Status sent = writer->Send(
        *image, {.metadata = {{"number", std::to_string(number)}, {"box", BoxOfCard(number)}}});
    if (!sent.ok()) return sent;  // Without Close(), readers learn that the film was cut.
  }
  return writer->Close();
}

}  // namespace

int main() {
  const absl::Status status = Film();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
