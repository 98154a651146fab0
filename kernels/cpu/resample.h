// The CPU's inner loops for a resize: they make the rows of one image of the result.
#ifndef BUFSRV_KERNELS_CPU_RESAMPLE_H_
#define BUFSRV_KERNELS_CPU_RESAMPLE_H_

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

// Gives the part of a row that shows the image, as pixels that follow each other, with their
// channels in the source's order.
class Resampler {
 public:
  // A row's memory must have this many bytes more than its pixels.
  static constexpr int kSpareBytes = 16;

  // `placed` must show some of an image. Both arguments must outlive this.
  Resampler(const Scene& scene, const Placement& placed);

  // Whether rows have the source's own values, in its dtype. Otherwise they are float32, with the
  // canvas's scale and offset applied.
  bool copies() const { return scene_.filter == Filter::kNearest && !scene_.is_nv12; }

  void MakeRow(int row, std::byte* out);

  // If copies(), MakeRow() needs no spare bytes, and these two may be called.
  int SourceRow(int row) const { return y_.WindowAt(row).begin; }
  // Writes a row of a uint8 image straight into the canvas, where `out` is its first pixel.
  void LookUpRow(int row, const ByteTable& table, std::byte* out) const;

 private:
  struct Column {
    int first;  // counted from `begin_`
    int count;
  };

  // Up to 64 adjacent columns whose source pixels lie within 256 bytes, which vector registers
  // hold.
  struct Block {
    std::array<uint8_t, 64> picks;  // each column's byte among those
    std::array<uint64_t, 4> masks;  // which of the bytes may be read
    int64_t offset;                 // of the bytes, from the pixel `begin_`
    int count;
  };

  // Bytes from the source of `row` to that of the next. The processor cannot foresee which rows are
  // skipped, so the loops prefetch that far ahead.
  int64_t StepDown(int row) const { return (SourceRow(row + 1) - SourceRow(row)) * picture_.row; }
  void PlanBlocks();
  template <int kSize>
  void LookUpBlocks(int row, const std::byte* planes, std::byte* out) const;
  void CopyNearest(int row, std::byte* out) const;
  template <int kSize, int kChannels>
  void LookUp(int row, const std::byte* table, std::byte* out) const;
  void Resample(int row, float* out);
  void ResampleWithAvx2(int row, float* out);
  // Sums the source rows that `row_weights_` is for, from `first` on, into `sums_`.
  template <typename Format>
  void SumChannels(int first);
  void SumNv12(int first);
  void Interleave();
  template <int kTaps>
  void SumAcross(float* out) const;

  const Scene& scene_;
  const Picture& picture_;
  const Sampling& y_;
  const int taps_;
  int begin_;  // the source columns that are needed
  int width_;
  bool is_packed_;  // whether a source row is one run of elements
  int step_;        // from one pixel to the next in `sums_`
  std::vector<Column> columns_;
  std::vector<Block> blocks_;          // empty unless LookUpBlocks() is the quicker way
  std::vector<float> column_weights_;  // `taps_` for each
  std::vector<float> row_weights_;
  std::vector<float> planes_;
  std::vector<float> sums_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_RESAMPLE_H_
