// Resizes in one pass. A block makes a strip of columns within a band of rows, and a thread one
// column of that: it resamples each source row across, and combines those down in its registers.
// So the source is read once, and nothing between the two directions goes through memory.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_STRIP_KERNEL_H_
#define BUFSRV_KERNELS_GPU_RESIZE_STRIP_KERNEL_H_

#include "kernels/gpu/resize/band.h"
#include "kernels/gpu/resize/readers.h"

namespace bufsrv::kernels {

// kTaps is 4 for the bicubic filter, and otherwise 2.
template <typename Reader, int kTaps>
class StripKernel {
 public:
  using Params = ResizeParams;
  static constexpr int kBlocksAtOnce = StripBlocksAtOnce(Reader::kIsStaged);

  // Returns how many steps follow, the same for all threads. A barrier comes before each.
  BUFSRV_INLINE int Prepare(const Params& params, const Thread& thread) {
    const Canvas& canvas = params.scene.canvas;
    uint32_t index = thread.block;
    const auto left = static_cast<int>(params.strips.Split(index) * thread.count);
    const int top = static_cast<int>(params.bands.Split(index)) * params.band_rows;
    const int plane = kChannels == 1 ? static_cast<int>(index) : 0;
    const int column =
        left + static_cast<int>(params.interleaves ? thread.index % kWarp * (thread.count / kWarp) +
                                                         thread.index / kWarp
                                                   : thread.index);
    const int bottom = Min(top + params.band_rows, canvas.height);

    // The part of the block that shows the image.
    const Placement placed = params.Place(thread.item);
    const int first_column = Max(left, placed.x.begin());
    const int last_column = Min(left + static_cast<int>(thread.count), placed.x.end()) - 1;
    const int first_row = Min(Max(top, placed.y.begin()), bottom);
    const int rows =
        first_column <= last_column ? Max(Min(bottom, placed.y.end()) - first_row, 0) : 0;

    is_shown_ = column >= first_column && column <= last_column;
    BUFSRV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      dst_[c] = Kept(canvas.data + (params.first_result + thread.item) * canvas.item +
                     first_row * canvas.row + column * canvas.pixel + canvas.channels[plane + c]);
    }
    if (column < canvas.width) {
      Pad(params, plane, top - first_row, 0);
      Pad(params, plane, is_shown_ ? rows : 0, bottom - first_row);
    }
    if (rows == 0) return 0;

    const Tables band(placed.y, first_row, rows);
    const Needed needed = {placed.x.WindowAt(first_column).begin,
                           placed.x.WindowAt(last_column).end, band.top(), band.bottom()};
    reader_.Open(params, thread, placed, plane, needed);
    turns_ = band.turns();
    BUFSRV_ROLLED
    for (auto turn = static_cast<int>(thread.index); turn < turns_; turn += thread.count) {
      if constexpr (Reader::kIsStaged) {
        reader_.stager.List(params.memory, thread, turn, band.RowAt(turn));
      } else {
        Table<int>(thread, params.memory.rows)[turn] = band.RowAt(turn);
      }
    }
    is_wide_ = placed.y.is_wide();
    setup_ = {placed.x, placed.y, column, needed.left, first_row, rows, plane};
    return 1 + CeilDiv(turns_, chunk_turns());
  }

  // Each step fetches a chunk. Meanwhile the first works out the weights, and each later one uses
  // the chunk before.
  BUFSRV_INLINE void Step(const Params& params, const Thread& thread, int step) {
    const int first = Min(step * chunk_turns(), turns_);
    if constexpr (Reader::kIsStaged) {
      reader_.stager.Fetch(params.memory, thread, step, first, Min(first + chunk_turns(), turns_));
    }
    if (step == 0) {
      Weigh(params, thread);
    } else if (is_shown_) {
      Use(params, thread, Kept(first));
    }
    if constexpr (Reader::kIsStaged) AwaitCopiesToShared();
  }

 private:
  using Tables = Band<kTaps>;
  static constexpr int kChannels = Reader::kChannels;

  static BUFSRV_INLINE bool HasChannel(const Params& params, int c) {
    return c < Reader::kFewestChannels || c < params.scene.channels;
  }

  BUFSRV_INLINE int chunk_turns() const {
    if constexpr (Reader::kIsStaged) return reader_.stager.chunk_turns();
    return turns_;
  }

  BUFSRV_INLINE auto WeightsAt(const Thread& thread, int index) const {
    return LoadShared<typename Tables::Weights>(
        thread, weights_ + index * sizeof(typename Tables::Weights));
  }
  BUFSRV_INLINE int DueAt(const Thread& thread, int row) const {
    return LoadShared<int>(thread, dues_ + row * sizeof(int));
  }

  // Rows count from the block's first that shows the image.
  BUFSRV_INLINE std::byte* Address(const Params& params, int c, int row) const {
    return Advance(dst_[c], row, static_cast<int32_t>(params.scene.canvas.row));
  }

  BUFSRV_INLINE void Pad(const Params& params, int plane, int begin, int end) const {
    const Canvas& canvas = params.scene.canvas;
    if (begin >= end) return;
    WithBrush(canvas, [&](auto brush) {
      BUFSRV_ROLLED
      for (int row = begin; row < end; ++row) {
        BUFSRV_UNROLL
        for (int c = 0; c < kChannels; ++c) {
          if (!HasChannel(params, c)) continue;
          brush.Store(Address(params, c, row), canvas.fill[plane + c]);
        }
      }
    });
  }

  BUFSRV_INLINE void Weigh(const Params& params, const Thread& thread) {
    Tables(setup_.y, setup_.first_row, setup_.rows).ListWeights(params.memory, thread);
    if (!is_shown_) return;
    weights_ = Kept(SharedAddress(thread, params.memory.row_weights));
    dues_ = Kept(SharedAddress(thread, params.memory.dues));
    const Window window = setup_.x.WindowAt(setup_.column);
    const float share =
        1 / reader_.template Weigh<kTaps>(params, thread, setup_.x, window, setup_.left);
    BUFSRV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      scale_[c] = params.scene.canvas.scale[setup_.plane + c] * share;
      offset_[c] = params.scene.canvas.offset[setup_.plane + c];
    }
  }

  // Takes the turns up to `end`.
  BUFSRV_INLINE void Use(const Params& params, const Thread& thread, int end) {
    due_ = DueAt(thread, stored_);
    BUFSRV_ROLLED
    for (; turn_ < end; turn_ += kRowsAtOnce) {
      float sums[kRowsAtOnce][kChannels] = {};
      reader_.Read(params, thread, turn_, sums);
      WithBrush(params.scene.canvas, [&](auto brush) {
        is_wide_ ? AddToSums(params, thread, brush, sums) : KeepRows(params, thread, brush, sums);
      });
    }
  }

  // One function for each of the two ways that Band describes. Each takes the rows of kRowsAtOnce
  // turns, and stores the rows of the result that are then due.
  template <typename Brush>
  BUFSRV_INLINE void AddToSums(const Params& params, const Thread& thread, Brush brush,
                               const float (*rows)[kChannels]) {
    BUFSRV_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      auto weights = WeightsAt(thread, turn_ + r);
      const auto add = [&] {
        BUFSRV_UNROLL
        for (int k = 0; k < kTaps; ++k) AddRow(weights.of[k], rows[r], kept_[k]);
      };
      const auto store = [&] {
        const float zeros[kChannels] = {};
        Store(params, thread, brush, kept_[0]);
        Push(zeros);
      };
      // This branch repeats the additions, so that moving the sums forward takes no instructions.
      if (due_ == turn_ + r) {
        BUFSRV_UNROLL
        for (float& weight : weights.of) weight = BitCast<float>(Kept(BitCast<uint32_t>(weight)));
        add();
        store();
        BUFSRV_ROLLED
        while (due_ == turn_ + r) store();
      } else {
        add();
      }
    }
  }

  template <typename Brush>
  BUFSRV_INLINE void KeepRows(const Params& params, const Thread& thread, Brush brush,
                              const float (*rows)[kChannels]) {
    BUFSRV_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      Push(rows[r]);
      BUFSRV_ROLLED
      while (due_ == turn_ + r) {
        const auto weights = WeightsAt(thread, stored_);
        float values[kChannels] = {};
        BUFSRV_UNROLL
        for (int k = 0; k < kTaps; ++k) AddRow(weights.of[k], kept_[k], values);
        Store(params, thread, brush, values);
      }
    }
  }

  static BUFSRV_INLINE void AddRow(float weight, const float* values, float* sums) {
    BUFSRV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      if constexpr (Reader::kIsStaged) {
        sums[c] = std::fma(weight, values[c], sums[c]);  // Bytes are finite.
      } else {
        AddWeighted(weight, values[c], sums[c]);
      }
    }
  }

  BUFSRV_INLINE void Push(const float* values) {
    BUFSRV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      BUFSRV_UNROLL
      for (int k = 0; k + 1 < kTaps; ++k) kept_[k][c] = kept_[k + 1][c];
      kept_[kTaps - 1][c] = values[c];
    }
  }

  template <typename Brush>
  BUFSRV_INLINE void Store(const Params& params, const Thread& thread, Brush brush,
                           const float* values) {
    due_ = DueAt(thread, stored_ + 1);
    BUFSRV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      if (!HasChannel(params, c)) continue;
      brush.Store(Address(params, c, stored_), std::fma(values[c], scale_[c], offset_[c]));
    }
    ++stored_;
  }

  // What only the first step needs.
  struct Setup {
    Sampling x;
    Sampling y;
    int column;
    int left;  // the first source column that the block needs
    int first_row;
    int rows;
    int plane;
  } setup_;

  Reader reader_;
  std::byte* dst_[kChannels];
  bool is_shown_;  // whether the thread's column shows the image
  bool is_wide_;
  int turns_;
  uint32_t weights_;  // the addresses of the Band's tables
  uint32_t dues_;
  int turn_ = 0;
  int due_;  // the turn of the next row to be stored
  int stored_ = 0;
  float scale_[kChannels];
  float offset_[kChannels];
  float kept_[kTaps][kChannels] = {};
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_STRIP_KERNEL_H_
