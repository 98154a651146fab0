// Reorders through shared memory: transposes, interleaving and de-interleaving of channels, flips,
// steps and broadcasts.
//
// A block copies its tile's source bytes in aligned vectors, as they lie, without looking at them.
// Then each thread picks out the elements of one aligned vector of the destination, converts them
// and stores it. So device memory sees only whole vectors, whatever the strides and alignment are.
#ifndef BUFSRV_KERNELS_GPU_TILE_KERNEL_H_
#define BUFSRV_KERNELS_GPU_TILE_KERNEL_H_

#include "kernels/gpu/convert.h"

namespace bufsrv::kernels {

BUFSRV_INLINE uint32_t Skewed(uint32_t offset, uint32_t skew) {
  return offset + (offset >> skew) * kVectorBytes;
}

// The first of a tile's vectors that a thread writes. A warp covers a short stretch of several
// runs, since threads along one run would all read from the same few banks.
struct TileVector {
  BUFSRV_INLINE TileVector(const TileParams& params, uint32_t thread)
      : way(thread >> params.lane_bits) {
    const uint32_t lane = thread - (way << params.lane_bits);
    run = params.run_slots.Split(way);
    along = (way << params.lane_bits) + lane;
  }

  uint32_t way;
  uint32_t run;
  uint32_t along;
};

// How many vectors a thread converts together. Choosing the formats costs as much as converting a
// few elements, so one choice serves several vectors.
BUFSRV_INLINE constexpr int TileVectorsAtOnce(int to, bool bits) { return bits || to == 1 ? 1 : 2; }

template <int kFrom, int kTo, bool kBits>
class TileKernel {
 public:
  using Params = TileParams;

  static BUFSRV_INLINE bool NeedsBarrier(const Params& /*params*/) { return true; }

  BUFSRV_INLINE void Prepare(const Params& params, const Thread& thread) {
    if (!kBits) ShareTable(params.common.scaling, thread);
    place_ = Origin(params.common, thread);
    const Readable readable(params.common, place_);
    uint32_t index = thread.block;
    const TileOrder::Tile tile = params.order.Split(index);
    start_ = static_cast<int>(tile.along * params.tile_length);
    first_run_ = tile.across * params.tile_runs;
    Locate<1>(params.common.grid, &index, &place_);
    runs_ = Min(params.tile_runs, params.runs - Min(first_run_, params.runs));
    if (runs_ == 0) return;

    uint32_t first_pixel = Max(start_ - static_cast<int>(params.lead), 0);
    uint32_t last_pixel = Min(start_ + params.tile_length, params.length) - 1;
    const uint32_t first_channel = params.channels.Split(first_pixel);
    const uint32_t last_channel = params.channels.Split(last_pixel);
    const uint32_t counts[kCoordinates] = {params.channels.divisor(), last_pixel - first_pixel + 1,
                                           runs_};
    int behind = 0;  // how far before the tile's first element its line starts
    int line_bytes = kFrom;
    BUFSRV_UNROLL
    for (int c = 0; c < kCoordinates; ++c) {
      const int reach = params.within_line[c] * params.shared[c] * static_cast<int>(counts[c] - 1);
      behind -= Min(reach, 0);
      line_bytes += Max(reach, -reach);
    }
    const std::byte* line =
        place_.src + params.src[kPixel] * first_pixel + params.src[kRun] * first_run_ - behind;
    const auto count_of = [&](Coordinate c) {
      return c == kChannel ? counts[kChannel]
             : c == kPixel ? counts[kPixel]
             : c == kRun   ? runs_
                           : 1;
    };
    const uint32_t near_count = count_of(params.lines[0].coordinate);
    const uint32_t skipped = params.trims_pixels ? first_channel : 0;
    const uint32_t padding =
        params.pads_runs && start_ == 0
            ? RoundUp<uint32_t>(params.lead * params.shared[kPixel], kVectorBytes)
            : 0;
    const Source source = {
        .first_line = line,
        // The lines that are skipped take no room.
        .first_offset = LowBits(line) % kVectorBytes -
                        skipped * params.shared[kChannel] / kVectorBytes * kVectorBytes + padding,
        .line_bytes = line_bytes,
        .near_count = near_count,
        .far_count = count_of(params.lines[1].coordinate),
        .first_near = skipped,
        .last_near_count = params.trims_pixels ? last_channel + 1 : near_count,
    };
    origin_ = source.first_offset + behind - params.shared[kPixel] * first_pixel;
    // Only tiles at the array's two ends have vectors that reach out of it.
    if (line + params.reach_begin >= readable.begin && line + params.reach_end <= readable.end) {
      const auto load = [&](TileLoad how) {
        ForEachVector(params, thread, source, [&](const std::byte* src, uint32_t offset) {
          CopyToShared(src, thread.shared + offset, how);
        });
      };
      // Each kind of load gets its own loop, which keeps the branch out of the loop.
      if (params.load == TileLoad::kPlain) load(TileLoad::kPlain);
      if (params.load == TileLoad::kPrefetching) load(TileLoad::kPrefetching);
      if (params.load == TileLoad::kThroughL1) load(TileLoad::kThroughL1);
    } else {
      ForEachVector(params, thread, source, [&](const std::byte* src, uint32_t offset) {
        if (readable.Covers(src, kVectorBytes)) {
          return CopyToShared(src, thread.shared + offset, params.load);
        }
        *reinterpret_cast<Vector<kVectorBytes>*>(thread.shared + offset) =
            LoadEdge<kVectorBytes>(src, readable);
      });
    }
    AwaitCopiesToShared();
  }

  BUFSRV_INLINE void Finish(const Params& params, const Thread& thread) {
    const TileVector vector(params, thread.index);
    if (vector.way >= params.ways) return;
    const int step = static_cast<int>(params.ways << params.lane_bits) * kElements;
    BUFSRV_ROLLED
    for (uint32_t run = vector.run; run < runs_; run += params.run_slots.divisor()) {
      uint32_t outer = first_run_ + run;
      const uint32_t inner = params.inner_runs.Split(outer);
      const Place place = {
          nullptr, place_.dst + params.run_dst[0] * inner + params.run_dst[1] * outer,
          place_.position + params.run_position[0] * inner + params.run_position[1] * outer};
      const Scaler scaler(params.common.scaling, thread, place.position);
      const uint32_t offset = origin_ + params.shared[kRun] * run;
      const int start = start_ - static_cast<int>(LowBits(place.dst) / kTo & params.lead);
      const int end =
          Min(start + static_cast<int>(params.tile_length), static_cast<int>(params.length));
      BUFSRV_ROLLED
      for (int first = start + static_cast<int>(vector.along) * kElements; first < end;
           first += kVectors * step) {
        Place places[kVectors];
        Register<kFrom> in[kVectors * kElements];
        BUFSRV_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          // A vector past the end does the first one's work again, and is not stored.
          const int at = first + i * step < end ? first + i * step : first;
          places[i] = {nullptr, place.dst + int64_t{at} * kTo, place.position + at};
          Gather(params, thread, offset, at, in + i * kElements);
        }
        Register<kTo> out[kVectors * kElements];
        CastGroups<kFrom, kTo, kBits, kVectors, kElements>(
            params.common, places, [&](int) { return scaler; }, in, out);
        BUFSRV_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          if (i > 0 && first + i * step >= end) break;
          StoreWithinRow<kElements, kTo>(places[i].dst, out + i * kElements, first + i * step,
                                         params.length);
        }
      }
    }
  }

 private:
  static constexpr int kElements = kVectorBytes / kTo;
  static constexpr int kVectors = TileVectorsAtOnce(kTo, kBits);

  // Applies the skew or the swizzle to an offset in shared memory. Only plain copies swizzle, since
  // casts have no instructions to spare.
  static BUFSRV_INLINE uint32_t Spread(uint32_t offset, const Params& params) {
    if (kBits && params.swizzled) {
      return offset ^ (offset >> params.skew) * kVectorBytes % kBankBytes;
    }
    return Skewed(offset, params.skew);
  }

  struct Source {
    const std::byte* first_line;
    uint32_t first_offset;  // where that is in shared memory, modulo 2^32
    int line_bytes;
    uint32_t near_count;
    uint32_t far_count;
    uint32_t first_near;       // in the first of the far lines
    uint32_t last_near_count;  // in the last
  };

  // Calls copy(address in the source, offset in shared memory) for this thread's share of the tile.
  // Each line has the same alignment in both.
  template <typename Copy>
  static BUFSRV_INLINE void ForEachVector(const Params& params, const Thread& thread,
                                          const Source& source, Copy copy) {
    const auto& [near, far] = params.lines;
    uint32_t first = thread.index;
    const uint32_t lane = params.line_threads.Split(first);
    if (first >= params.lines_at_once) return;
    const uint32_t step = params.line_threads.divisor() * kVectorBytes;
    const int64_t base_step = Kept((near.src - near.shared) * params.lines_at_once);
    const uint32_t start_step = Kept(near.shared * params.lines_at_once);
    BUFSRV_ROLLED
    for (uint32_t j = 0; j < source.far_count; ++j) {
      uint32_t i = first + (j == 0 ? source.first_near : 0);
      const uint32_t end = j + 1 == source.far_count ? source.last_near_count : source.near_count;
      // `base` plus an offset in shared memory is the address in the source.
      uint32_t start = source.first_offset + near.shared * i + far.shared * j;
      const std::byte* base = source.first_line + near.src * i + far.src * j - start;
      BUFSRV_ROLLED
      for (; i < end; i += params.lines_at_once) {
        BUFSRV_ROLLED
        for (uint32_t offset = (start / kVectorBytes + lane) * kVectorBytes;
             offset < start + source.line_bytes; offset += step) {
          copy(base + offset, kInlineTableBytes + Spread(offset, params));
        }
        base += base_step;
        start += start_step;
      }
    }
  }

  // Reads the elements from `first` on of the run whose element 0 would be at offset `run`.
  static BUFSRV_INLINE void Gather(const Params& params, const Thread& thread, uint32_t run,
                                   int first, Register<kFrom>* in) {
    uint32_t offsets[kElements];
    FindOffsets(params, run, first, offsets);
    BUFSRV_UNROLL
    for (int i = 0; i < kElements; ++i) {
      in[i] = *reinterpret_cast<const Word<kFrom>*>(thread.shared + kInlineTableBytes + offsets[i]);
    }
  }

  // The cases go from the cheapest to the most general.
  static BUFSRV_INLINE void FindOffsets(const Params& params, uint32_t run, int first,
                                        uint32_t* offsets) {
    // Finds `period` offsets, and each of the rest `stride` after the one a period before.
    const auto fill = [&](int period, uint32_t stride, auto offset_of) {
      BUFSRV_UNROLL
      for (int i = 0; i < kElements; ++i) {
        offsets[i] = i < period ? offset_of(i) : offsets[i - period] + stride;
      }
    };
    const uint32_t skew = params.skew;
    const uint32_t per_pixel = params.shared[kPixel];
    const uint32_t per_channel = params.shared[kChannel];
    const uint32_t channels = params.channels.divisor();
    const uint32_t per_wrap = per_pixel - channels * per_channel;
    const bool whole = params.pads_runs || IsWithinRow(first, kElements, params.length);

    if (whole && channels == 1) {
      const uint32_t start = run + first * per_pixel;
      // With a lead, this branch would diverge within a warp.
      if (skew == kNoSkew ||
          (!params.pads_runs && start >> skew == (start + (kElements - 1) * per_pixel) >> skew)) {
        return fill(1, per_pixel, [&](int) { return Spread(start, params); });
      }
      return fill(kElements, 0, [&](int i) { return Skewed(start + i * per_pixel, skew); });
    }
    if (whole) {
      uint32_t pixel = first;
      const uint32_t channel = params.channels.Split(pixel);
      const uint32_t start = run + pixel * per_pixel + channel * per_channel;
      const auto offset_of = [&](int i) {
        return start + i * per_channel + ((channel + i) * params.channel_magic >> 20) * per_wrap;
      };
      if (kElements > 4 && skew == kNoSkew) {
        if (channels == 3) return fill(3, per_pixel, offset_of);
        if (channels <= 4) return fill(4, channels == 4 ? per_pixel : 2 * per_pixel, offset_of);
      }
      return fill(kElements, 0, [&](int i) { return Skewed(offset_of(i), skew); });
    }
    // At a run's ends, the nearest element stands in for those that will not be stored.
    fill(kElements, 0, [&](int i) {
      const uint32_t at = Min<uint32_t>(Max(first + i, 0), params.length - 1);
      return Spread(run + at * per_channel + params.channels.Quotient(at) * per_wrap, params);
    });
  }

  Place place_;  // of element 0 of run 0, in this cell of the grid
  uint32_t
      origin_;  // where element 0 of the tile's first run would be in shared memory, modulo 2^32
  int start_;   // where in the runs the tile starts, before any lead
  uint32_t first_run_;
  uint32_t runs_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_TILE_KERNEL_H_
