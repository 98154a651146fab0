// The CPU's inner loops for the filter "nearest", except from NV12, which Resampler handles.
#ifndef BUFSRV_KERNELS_CPU_NEAREST_H_
#define BUFSRV_KERNELS_CPU_NEAREST_H_

#include <array>
#include <vector>

#include "kernels/plan/scene.h"

namespace bufsrv::kernels {

// What each value of a uint8 source becomes in the canvas's dtype.
struct ByteTable {
  static constexpr int kValues = 256;

  std::vector<std::byte> elements;  // by channel, value and byte of the element
  std::vector<std::byte> planes;    // the same by channel, byte of the element and value
};

// Produces the rows of one resized image, without their padding.
class NearestPicker {
 public:
  static bool Suits(const Scene& scene) {
    return scene.filter == Filter::kNearest && !scene.is_nv12;
  }

  // `placed` must show some of an image. Both arguments must outlive this.
  NearestPicker(const Scene& scene, const Placement& placed);

  int SourceRow(int row) const { return y_.WindowAt(row).begin; }
  // Writes the source's own pixels, one after another, with their channels side by side.
  void CopyRow(int row, std::byte* out) const;
  // Writes a row of a uint8 image straight into the canvas, where `out` is its first pixel.
  void LookUpRow(int row, const ByteTable& table, std::byte* out) const;

 private:
  // Up to 64 adjacent columns whose source pixels lie within 256 bytes, which vector registers
  // hold.
  struct Block {
    std::array<uint8_t, 64> picks;  // each column's byte among those
    std::array<uint64_t, 4> masks;  // which of the bytes may be read
    int64_t offset;                 // of the bytes, from the pixel `begin_`
    int count;
  };

  const std::byte* FirstPixel(int row) const {
    return picture_.data + SourceRow(row) * picture_.row + begin_ * picture_.pixel;
  }
  // The bytes from the source row of `row` to that of `row + 1`. The loops prefetch that far ahead,
  // since the hardware cannot predict which rows are skipped.
  int64_t StepDown(int row) const { return (SourceRow(row + 1) - SourceRow(row)) * picture_.row; }
  void PlanBlocks();
  template <int kSize>
  void LookUpBlocks(int row, const std::byte* planes, std::byte* out) const;
  template <int kSize, int kChannels>
  void LookUp(int row, const std::byte* table, std::byte* out) const;

  const Scene& scene_;
  const Picture& picture_;
  const Sampling& y_;
  const int begin_;  // the source columns that are needed
  int width_;
  std::vector<int> columns_;   // each one's source, counted from `begin_`
  std::vector<Block> blocks_;  // empty unless LookUpBlocks() is the quicker way
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_NEAREST_H_
