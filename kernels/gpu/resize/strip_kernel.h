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
  static constexpr int kBlocksAtOnce = Reader::kIsStaged ? 3 : 2;

  // Returns how many steps follow, the same for all threads. A barrier comes before each.
  BUFSRV_INLINE int Prepare(const Params& params, const Thread& thread) {
    const Canvas& canvas = params.scene.canvas;
    uint32_t index = thread.block;
    const auto left = static_cast<int>(params.strips.Split(index) * thread.count);
    const int top = static_cast<int>(params.bands.Split(index)) * params.band_rows;
    const int plane = kChannels == 1 ? static_cast<int>(index) : 0;
    const int column = left + static_cast<int>(thread.index);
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
      dst_[c] = canvas.data + (params.first_result + thread.item) * canvas.item +
                first_row * canvas.row + column * canvas.pixel + canvas.channels[plane + c];
    }
    if (column < canvas.width) {
      Pad(params, plane, top - first_row, 0);
      Pad(params, plane, is_shown_ ? rows : 0, bottom - first_row);
    }
    if (rows == 0) return 0;

    const int begin = placed.x.WindowAt(first_column).begin;
    reader_.Open(params, placed, plane, begin, placed.x.WindowAt(last_column).end);
    const Tables band(placed.y, first_row, rows);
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
    setup_ = {placed.x, placed.y, column, begin, first_row, rows, plane};
    return 1 + CeilDiv(turns_, chunk_turns());
  }

  // The first step works out the weights while the first chunks are on their way. Each later one
  // uses a chunk.
  BUFSRV_INLINE void Step(const Params& params, const Thread& thread, int step) {
    const auto ahead = static_cast<int>(params.memory.stages) - 1;
    if (step == 0) {
      BUFSRV_ROLLED
      for (int chunk = 0; chunk < ahead; ++chunk) Fetch(params, thread, chunk, chunk);
      Weigh(params, thread);
    } else {
      Fetch(params, thread, step - 1 + ahead, stage_ == 0 ? ahead : stage_ - 1);
      if (is_shown_) Use(params, thread, step - 1);
      stage_ = stage_ == ahead ? 0 : stage_ + 1;
    }
    if constexpr (Reader::kIsStaged) AwaitCopiesToShared(/*but_last=*/ahead > 1);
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

  // Rows count from the block's first that shows the image.
  BUFSRV_INLINE std::byte* Address(const Params& params, int c, int row) const {
    return dst_[c] + int64_t{row} * static_cast<int32_t>(params.scene.canvas.row);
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
    const Window window = setup_.x.WindowAt(setup_.column);
    const float share = 1 / reader_.Weigh(params, thread, setup_.x, window, setup_.begin);
    BUFSRV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      scale_[c] = params.scene.canvas.scale[setup_.plane + c] * share;
      offset_[c] = params.scene.canvas.offset[setup_.plane + c];
    }
  }

  BUFSRV_INLINE void Fetch(const Params& params, const Thread& thread, int chunk, int stage) const {
    if constexpr (Reader::kIsStaged) {
      const int first = Min(chunk * chunk_turns(), turns_);
      reader_.stager.Fetch(params.memory, thread, stage, first, Min(first + chunk_turns(), turns_));
      EndCopiesToShared();
    }
  }

  BUFSRV_INLINE void Use(const Params& params, const Thread& thread, int chunk) {
    const int first = chunk * chunk_turns();
    const int end = Min(first + chunk_turns(), turns_);
    BUFSRV_ROLLED
    for (int turn = first; turn < end; turn += kRowsAtOnce) {
      float sums[kRowsAtOnce][kChannels] = {};
      reader_.Read(params, thread, turn, sums);
      WithBrush(params.scene.canvas, [&](auto brush) {
        is_wide_ ? Combine<true>(params, thread, brush, turn, sums)
                 : Combine<false>(params, thread, brush, turn, sums);
      });
    }
  }

  // Takes the rows of kRowsAtOnce turns, and stores the rows of the result that are then due.
  template <bool kIsWide, typename Brush>
  BUFSRV_INLINE void Combine(const Params& params, const Thread& thread, Brush brush, int turn,
                             const float (*sums)[kChannels]) {
    const int* const dues = Table<int>(thread, params.memory.dues);
    const auto* const all_weights =
        Table<typename Tables::Weights>(thread, params.memory.row_weights);
    int due = dues[stored_];
    BUFSRV_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      if constexpr (kIsWide) {
        const auto weights = all_weights[turn + r];
        BUFSRV_UNROLL
        for (int k = 0; k < kTaps; ++k) AddRow(weights.of[k], sums[r], kept_[k]);
      } else {
        Push(sums[r]);
      }
      BUFSRV_ROLLED
      while (due == turn + r) {
        float values[kChannels] = {};
        if constexpr (kIsWide) {
          Store(params, brush, kept_[0]);
          Push(values);
        } else {
          const auto weights = all_weights[stored_];
          BUFSRV_UNROLL
          for (int k = 0; k < kTaps; ++k) AddRow(weights.of[k], kept_[k], values);
          Store(params, brush, values);
        }
        due = dues[++stored_];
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
  BUFSRV_INLINE void Store(const Params& params, Brush brush, const float* values) {
    BUFSRV_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      if (!HasChannel(params, c)) continue;
      brush.Store(Address(params, c, stored_), std::fma(values[c], scale_[c], offset_[c]));
    }
  }

  // What only the first step needs.
  struct Setup {
    Sampling x;
    Sampling y;
    int column;
    int begin;  // the first source column that the block needs
    int first_row;
    int rows;
    int plane;
  } setup_;

  Reader reader_;
  std::byte* dst_[kChannels];
  bool is_shown_;  // whether the thread's column shows the image
  bool is_wide_;
  int turns_;
  int stage_ = 0;
  int stored_ = 0;
  float scale_[kChannels];
  float offset_[kChannels];
  float kept_[kTaps][kChannels] = {};
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_STRIP_KERNEL_H_
