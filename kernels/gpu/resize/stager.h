// Brings the source rows of a strip into shared memory, one chunk ahead of their use.
#ifndef BUFSRV_KERNELS_GPU_RESIZE_STAGER_H_
#define BUFSRV_KERNELS_GPU_RESIZE_STAGER_H_

#include "kernels/gpu/resize/params.h"
#include "kernels/gpu/resize/shared.h"

namespace bufsrv::kernels {

// The room for a line of that many bytes, at any alignment.
BUFSRV_INLINE constexpr uint32_t LinePitch(uint32_t bytes) {
  return (bytes + 2 * kVectorBytes - 2) / kVectorBytes * kVectorBytes;
}

// One range of columns in each row of a plane, which spans less than 2^31 bytes. Such a *line* is
// copied in aligned vectors, so it has the same alignment in shared memory.
struct StagedPlane {
  StagedPlane() = default;
  // The plane has `rows` rows of `row_bytes`, and a line starts `skip` bytes into each.
  BUFSRV_INLINE StagedPlane(const std::byte* data, int64_t row_stride, int rows, int row_bytes,
                            int skip)
      : stride(static_cast<uint32_t>(row_stride)) {
    const auto reach = static_cast<int>(row_stride * (rows - 1));
    const std::byte* const lowest = data + Min(reach, 0);
    begin = LowBits(lowest) % kVectorBytes;
    end = begin + Max(reach, -reach) + row_bytes;
    base = Kept(lowest - begin);
    first = begin - Min(reach, 0) + skip;
  }

  // Where the line of that row starts.
  BUFSRV_INLINE uint32_t Find(int row) const { return first + stride * row; }
  // Whether that many bytes may be read, from the start of the vector that `offset` is in.
  BUFSRV_INLINE bool Covers(uint32_t offset, uint32_t bytes) const {
    offset -= offset % kVectorBytes;
    return offset >= begin && offset + bytes <= end;
  }

  const std::byte* base;  // aligned; offsets count from here
  uint32_t begin;         // no byte outside [begin, end) is read
  uint32_t end;
  uint32_t first;
  uint32_t stride;
};

// Two stages take turns to hold a *chunk*: the lines of several turns, plane after plane. A second
// plane has a row for every two of the first's.
//
// For each line, one table leads from an offset in the plane's part of the stage to the offset in
// the plane, and another has the address of the line's first byte.
template <int kPlanes>
class Stager {
 public:
  using Starts = Aligned<uint32_t, kRowsAtOnce * kPlanes>;

  // The caller sets the planes first. Only the rows [top, bottom) will be read.
  BUFSRV_INLINE void Shape(const StripMemory& memory, const Thread& thread, int line_bytes, int top,
                           int bottom) {
    lines_ = Kept(SharedAddress(thread, memory.lines));
    pitch_ = LinePitch(line_bytes);
    magic_ = UINT32_MAX / pitch_ + 1;
    chunk_turns_ = memory.plane_room / (kRowsAtOnce * pitch_) * kRowsAtOnce;
    is_inside_ = true;
    BUFSRV_UNROLL
    for (int i = 0; i < kPlanes; ++i) {
      is_inside_ &= planes[i].Covers(planes[i].Find(top >> i), pitch_) &&
                    planes[i].Covers(planes[i].Find((bottom - 1) >> i), pitch_);
    }
  }

  BUFSRV_INLINE int chunk_turns() const { return static_cast<int>(chunk_turns_); }

  BUFSRV_INLINE void List(const StripMemory& memory, const Thread& thread, uint32_t turn,
                          int row) const {
    const uint32_t chunk = turn / chunk_turns_;
    const uint32_t room = (turn - chunk * chunk_turns_) * pitch_;
    BUFSRV_UNROLL
    for (int i = 0; i < kPlanes; ++i) {
      const uint32_t offset = planes[i].Find(row >> i);
      const uint32_t lead = offset % kVectorBytes;
      Table<uint32_t>(thread, memory.rows)[turn * kPlanes + i] = offset - lead - room;
      Table<uint32_t>(thread, memory.lines)[turn * kPlanes + i] = SharedAddress(
          thread, chunk % 2 * memory.stage_bytes + i * memory.plane_room + room + lead);
    }
  }

  // Starts to copy this thread's share of a chunk, which has the turns [first, end).
  BUFSRV_INLINE void Fetch(const StripMemory& memory, const Thread& thread, int chunk, int first,
                           int end) const {
    const uint32_t rows = Kept(SharedAddress(thread, memory.rows + first * kPlanes * 4));
    std::byte* const stage = thread.shared + Kept(chunk % 2 * memory.stage_bytes);
    const uint32_t bytes = (end - first) * pitch_;
    const auto for_each_vector = [&](auto copy) {
      BUFSRV_ROLLED
      for (uint32_t at = thread.index * kVectorBytes; at < bytes;
           at += thread.count * kVectorBytes) {
        const auto shifts = LoadShared<Aligned<uint32_t, kPlanes>>(
            thread, rows + MultiplyHigh(at, magic_) * kPlanes * 4);
        BUFSRV_UNROLL
        for (int i = 0; i < kPlanes; ++i) {
          copy(planes[i], shifts.of[i] + at, stage + (i * memory.plane_room + at));
        }
      }
    };
    if (is_inside_) {
      return for_each_vector([](const StagedPlane& plane, uint32_t offset, std::byte* shared) {
        CopyToShared(plane.base + offset, shared);
      });
    }
    for_each_vector([](const StagedPlane& plane, uint32_t offset, std::byte* shared) {
      if (plane.Covers(offset, kVectorBytes)) return CopyToShared(plane.base + offset, shared);
      if (offset >= plane.end) return;
      *reinterpret_cast<Vector<kVectorBytes>*>(shared) = LoadEdge<kVectorBytes>(
          plane.base + offset, {plane.base + plane.begin, plane.base + plane.end});
    });
  }

  // The addresses of the lines of the kRowsAtOnce turns from `turn` on.
  BUFSRV_INLINE Starts Find(const Thread& thread, uint32_t turn) const {
    return LoadShared<Starts>(thread, lines_ + turn * kPlanes * 4);
  }

  StagedPlane planes[kPlanes];

 private:
  uint32_t lines_;
  uint32_t pitch_;
  uint32_t magic_;  // divides an offset in a stage by the pitch
  uint32_t chunk_turns_;
  bool is_inside_;  // whether no vector reaches out of its plane
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RESIZE_STAGER_H_
