// Reads a JPEG's markers, to tell whether nvJPEG decodes it as libjpeg does.
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include "client/python/src/boundary.h"

namespace bufsrv::python {
namespace {

// Marker codes: ITU-T T.81, table B.1.
constexpr int kBaselineFrame = 0xC0;
constexpr int kHuffmanTables = 0xC4;
constexpr int kFirstRestart = 0xD0;
constexpr int kLastRestart = 0xD7;
constexpr int kEndOfImage = 0xD9;
constexpr int kStartOfScan = 0xDA;
constexpr int kQuantizationTables = 0xDB;
constexpr int kRestartInterval = 0xDD;
constexpr int kFirstApplication = 0xE0;
constexpr int kAdobe = 0xEE;
constexpr int kLastApplication = 0xEF;
constexpr int kComment = 0xFE;

// libjpeg upsamples the chroma of a very narrow image in another way.
constexpr int kShortestSide = 16;
constexpr int kLongestSide = 16384;  // the hardware decoder's limit

// Past the end, 0.
int ByteAt(std::string_view bytes, size_t at) {
  return at < bytes.size() ? static_cast<uint8_t>(bytes[at]) : 0;
}

int WordAt(std::string_view bytes, size_t at) {
  return (ByteAt(bytes, at) << 8) | ByteAt(bytes, at + 1);
}

struct Frame {
  int height;
  int width;
  int components;
  int sampling;  // the luma's factors, or 0 for gray
};

// Empty unless the frame is 8-bit gray, or YCbCr in 4:4:4, 4:2:2 or 4:2:0.
std::optional<Frame> ReadFrame(std::string_view segment) {
  Frame frame = {WordAt(segment, 1), WordAt(segment, 3), ByteAt(segment, 5), ByteAt(segment, 7)};
  const auto [shorter, longer] = std::minmax(frame.height, frame.width);
  if (ByteAt(segment, 0) != 8 || shorter < kShortestSide || longer > kLongestSide ||
      segment.size() != 6 + (3 * static_cast<size_t>(frame.components))) {
    return std::nullopt;
  }
  if (frame.components == 1 && frame.sampling == 0x11) {
    frame.sampling = 0;
    return frame;
  }
  const bool is_usual = frame.sampling == 0x11 || frame.sampling == 0x21 || frame.sampling == 0x22;
  const bool has_plain_chroma = ByteAt(segment, 10) == 0x11 && ByteAt(segment, 13) == 0x11;
  const bool is_rgb = ByteAt(segment, 6) == 'R';
  if (frame.components == 3 && is_usual && has_plain_chroma && !is_rgb) return frame;
  return std::nullopt;
}

// Whether the first marker in a scan's data, restart markers aside, is the end of the image.
bool IsWholeScan(std::string_view data) {
  for (size_t at = data.find('\xFF'); at != std::string_view::npos;
       at = data.find('\xFF', at + 2)) {
    const int code = ByteAt(data, at + 1);
    if (code != 0 && (code < kFirstRestart || code > kLastRestart)) return code == kEndOfImage;
  }
  return false;
}

// Returns (height, width, sampling) if the file is a whole baseline JPEG with one scan, and with
// colours that ReadFrame() takes. nvJPEG refuses some other files, and gives wrong pixels for some.
std::optional<std::tuple<int, int, int>> InspectJpeg(const nb::bytes& bytes) {
  std::string_view rest(bytes.c_str(), bytes.size());
  if (!rest.starts_with("\xFF\xD8")) return std::nullopt;
  rest.remove_prefix(2);
  std::optional<Frame> frame;
  bool has_huffman = false;
  bool has_quantization = false;
  bool is_ycbcr = true;
  while (ByteAt(rest, 0) == 0xFF) {
    const int code = ByteAt(rest, 1);
    const size_t length = WordAt(rest, 2);
    if (length < 2 || length + 2 > rest.size()) break;
    const std::string_view segment = rest.substr(4, length - 2);
    rest.remove_prefix(length + 2);
    if (code == kStartOfScan) {
      if (!frame || !has_huffman || !has_quantization || (frame->components == 3 && !is_ycbcr) ||
          ByteAt(segment, 0) != frame->components || !IsWholeScan(rest)) {
        break;
      }
      return std::tuple(frame->height, frame->width, frame->sampling);
    }
    if (code == kBaselineFrame && !frame) {
      frame = ReadFrame(segment);
      if (!frame) break;
    } else if (code == kHuffmanTables) {
      has_huffman = true;
    } else if (code == kQuantizationTables) {
      has_quantization = true;
    } else if (code == kAdobe && segment.starts_with("Adobe")) {
      is_ycbcr = ByteAt(segment, 11) == 1;
    } else if (code != kRestartInterval && code != kComment &&
               (code < kFirstApplication || code > kLastApplication)) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace

void BindJpegs(nb::module_& module) { module.def("inspect_jpeg", InspectJpeg); }

}  // namespace bufsrv::python
