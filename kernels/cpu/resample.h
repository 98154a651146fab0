// The CPU's inner loops for a resize that weighs pixels: they make the rows of one image.
#ifndef BUFSRV_KERNELS_CPU_RESAMPLE_H_
#define BUFSRV_KERNELS_CPU_RESAMPLE_H_

#include <vector>

#include "kernels/plan/scene.h"

namespace bufsrv::kernels {

// Produces the rows of one resized image, without their padding: packed pixels, with channels in
// the source's order, and the canvas's scale and offset applied.
class Resampler {
 public:
  // A row's memory must have this many bytes more than its pixels.
  static constexpr int kSpareBytes = 16;

  // `placed` must show some of an image. Both arguments must outlive this.
  Resampler(const Scene& scene, const Placement& placed);

  void MakeRow(int row, float* out);

 private:
  struct Column {
    int first;  // counted from `begin_`
    int count;
  };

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
  std::vector<float> column_weights_;  // `taps_` for each
  std::vector<float> row_weights_;
  std::vector<float> planes_;
  std::vector<float> sums_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_RESAMPLE_H_
