// The tables by which a block of the strip kernel resamples down its band of the result.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_BAND_H_
#define BUFSRV_KERNELS_GPU_RESIZE_BAND_H_

#include "kernels/gpu/resize/params.h"
#include "kernels/gpu/resize/shared.h"

namespace bufsrv::kernels {

// A block reads a list of source rows, one a *turn*. A row of the result is *due* at the turn that
// reads its window's last row. A thread keeps kTaps values for each channel, in one of two ways:
//
//   With a wide filter, they are the sums of the next kTaps rows to be due, and there are weights
//   for each turn. So a window of any height takes no more registers.
//   Otherwise they are the last kTaps rows read, and there are weights for each row of the result.
template <int kTaps>
class Band {
 public:
  using Weights = Aligned<float, kTaps>;

  // For the `count` rows of the result from `first` on, which all show the image.
  BUFSRV_INLINE Band(const Sampling& y, int first, int count)
      : y_(y),
        first_(first),
        count_(count),
        top_(y.WindowAt(first).begin),
        bottom_(y.WindowAt(first + count - 1).end),
        skips_rows_(!y.is_wide() && count * y.taps() < bottom_ - top_) {}

  // The band reads source rows within [top(), bottom()).
  BUFSRV_INLINE int top() const { return top_; }
  BUFSRV_INLINE int bottom() const { return bottom_; }

  // A multiple of kRowsAtOnce. The turns added by rounding reread a row, to no effect.
  BUFSRV_INLINE int turns() const {
    return RoundUp(skips_rows_ ? count_ * y_.taps() : bottom_ - top_, kRowsAtOnce);
  }

  BUFSRV_INLINE int RowAt(int turn) const {
    int row = top_ + turn;
    if (skips_rows_) {
      const int index = Min(turn / y_.taps(), count_ - 1);
      row = y_.WindowAt(first_ + index).end + turn - (index + 1) * y_.taps();
    }
    return Min(Max(row, top_), bottom_ - 1);
  }

  // Fills in this thread's share of the weights, and of the list of turns at which rows are due.
  // That list ends with the sentinel INT32_MAX.
  BUFSRV_INLINE void ListWeights(const StripMemory& memory, const Thread& thread) const {
    auto* const weights = Table<Weights>(thread, memory.row_weights);
    int* const dues = Table<int>(thread, memory.dues);
    if (thread.index == 0) dues[count_] = INT32_MAX;
    BUFSRV_ROLLED
    for (auto index = static_cast<int>(thread.index); index < count_; index += thread.count) {
      const Window window = y_.WindowAt(first_ + index);
      float sum = 0;
      BUFSRV_ROLLED
      for (int row = window.begin; row < window.end; ++row) sum += y_.Weight<kTaps>(window, row);
      const auto weight_of = [&, share = 1 / sum](int row) {
        return y_.Weight<kTaps>(window, row) * (row >= window.begin ? share : 0);
      };
      dues[index] = (skips_rows_ ? (index + 1) * y_.taps() : window.end - top_) - 1;
      // A sum moves one place forward whenever an earlier row is due. Places that no row of the
      // band has are never stored, so they need no weights.
      int end = window.end;
      BUFSRV_ROLLED
      for (int place = 0; place < kTaps; ++place) {
        if (!y_.is_wide()) {
          weights[index].of[place] = weight_of(window.end - kTaps + place);
          continue;
        }
        const int begin = index > place ? y_.WindowAt(first_ + index - place - 1).end : top_;
        BUFSRV_ROLLED
        for (int row = begin; row < end; ++row) {
          weights[row - top_].of[place] = weight_of(row);
        }
        end = begin;
      }
    }
  }

 private:
  const Sampling& y_;
  const int first_;
  const int count_;
  const int top_;
  const int bottom_;
  const bool skips_rows_;  // Windows lie apart, so each has turns of its own.
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_BAND_H_
