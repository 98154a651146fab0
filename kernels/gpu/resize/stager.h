// Brings the source rows of a strip into shared memory, some chunks ahead of their use.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_STAGER_H_
#define BUFSRV_KERNELS_GPU_RESIZE_STAGER_H_

#include "kernels/gpu/parts.h"
#include "kernels/gpu/resize/params.h"

namespace bufsrv::kernels {

// Values that one instruction loads from shared memory.
template <typename T, int kCount>
struct alignas(Min<size_t>(sizeof(T) * kCount, kVectorBytes)) Aligned {
  T of[kCount];
};

// The part of shared memory that starts at `offset`.
template <typename T>
BUFSRV_INLINE T* Table(const Thread& thread, uint32_t offset) {
  return reinterpret_cast<T*>(thread.shared + offset);
}

// The room for a line of that many bytes, at any alignment.
BUFSRV_INLINE constexpr uint32_t LinePitch(uint32_t bytes) {
  return (bytes / kVectorBytes + 2) * kVectorBytes;
}

// The same stretch of each row of one plane, whose bytes span less than 2^31. A line is copied in
// aligned vectors, so it has the same alignment in shared memory. No byte outside the plane's span
// is read.
class StagedPlane {
 public:
  StagedPlane() = default;
  // The plane has `rows` rows of `row_bytes`, and the stretch starts `first` bytes into each.
  BUFSRV_INLINE StagedPlane(const std::byte* data, int64_t stride, int rows, int row_bytes,
                            int first)
      : stride_(static_cast<uint32_t>(stride)) {
    const auto reach = static_cast<int>(stride * (rows - 1));
    const std::byte* const lowest = data + Min(reach, 0);
    begin_ = LowBits(lowest) % kVectorBytes;
    end_ = begin_ + Max(reach, -reach) + row_bytes;
    base_ = lowest - begin_;
    first_ = begin_ - Min(reach, 0) + first;
  }

  // Where the stretch of that row starts.
  BUFSRV_INLINE uint32_t Find(int row) const { return first_ + stride_ * row; }

  // Starts to copy the aligned vector at that offset.
  BUFSRV_INLINE void Copy(uint32_t offset, std::byte* shared) const {
    if (offset >= begin_ && offset + kVectorBytes <= end_) {
      CopyToShared(base_ + offset, shared);
    } else if (offset < end_) {
      *reinterpret_cast<Vector<kVectorBytes>*>(shared) =
          LoadEdge<kVectorBytes>(base_ + offset, {base_ + begin_, base_ + end_});
    }
  }

 private:
  const std::byte* base_;  // aligned; offsets count from here
  uint32_t begin_;
  uint32_t end_;
  uint32_t first_;
  uint32_t stride_;
};

// A stage holds one *chunk*: the lines of several turns. With two planes, the second has a row for
// every two of the first's, and each turn has a line of both.
//
// For each line, one table says where its first vector is in the plane, and another where its first
// byte will be in shared memory.
template <int kPlanes>
class Stager {
 public:
  using Starts = Aligned<uint32_t, kRowsAtOnce * kPlanes>;

  // The caller sets the planes first.
  BUFSRV_INLINE void Shape(const StripMemory& memory, int line_bytes) {
    pitch_ = LinePitch(line_bytes);
    magic_ = UINT32_MAX / pitch_ + 1;
    chunk_turns_ = memory.stage_room / (kPlanes * kRowsAtOnce * pitch_) * kRowsAtOnce;
  }

  BUFSRV_INLINE int chunk_turns() const { return static_cast<int>(chunk_turns_); }

  BUFSRV_INLINE void List(const StripMemory& memory, const Thread& thread, uint32_t turn,
                          int row) const {
    const uint32_t chunk = turn / chunk_turns_;
    const uint32_t first = chunk % memory.stages * memory.stage_bytes +
                           (turn - chunk * chunk_turns_) * kPlanes * pitch_;
    BUFSRV_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      const uint32_t offset = planes[plane].Find(row >> plane);
      const uint32_t lead = offset % kVectorBytes;
      Table<uint32_t>(thread, memory.rows)[turn * kPlanes + plane] = offset - lead;
      Table<uint32_t>(thread, memory.lines)[turn * kPlanes + plane] = first + plane * pitch_ + lead;
    }
  }

  // Starts to copy this thread's share of the turns [first, end) to that stage.
  BUFSRV_INLINE void Fetch(const StripMemory& memory, const Thread& thread, int stage, int first,
                           int end) const {
    const auto* const rows = Table<Aligned<uint32_t, kPlanes>>(thread, memory.rows) + first;
    std::byte* const lines = thread.shared + stage * memory.stage_bytes;
    const auto bytes = static_cast<int>((end - first) * pitch_);
    BUFSRV_ROLLED
    for (uint32_t at = thread.index * kVectorBytes; static_cast<int>(at) < bytes;
         at += thread.count * kVectorBytes) {
      const uint32_t index = MultiplyHigh(at, magic_);
      const uint32_t along = at - index * pitch_;
      const auto offsets = rows[index];
      BUFSRV_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        planes[plane].Copy(offsets.of[plane] + along,
                           lines + (at + (index * (kPlanes - 1) + plane) * pitch_));
      }
    }
  }

  // Where the lines of the kRowsAtOnce turns from `turn` on start in shared memory.
  static BUFSRV_INLINE Starts Find(const StripMemory& memory, const Thread& thread, uint32_t turn) {
    return *Table<Starts>(thread, memory.lines + turn * kPlanes * 4);
  }

  StagedPlane planes[kPlanes];

 private:
  uint32_t pitch_;
  uint32_t magic_;  // divides an offset in a stage by the pitch
  uint32_t chunk_turns_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_STAGER_H_
