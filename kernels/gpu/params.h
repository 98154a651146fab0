// What the planner tells the kernels. Counts and positions are below 2^31; addresses have 64 bits.
#ifndef BUFSRV_KERNELS_GPU_PARAMS_H_
#define BUFSRV_KERNELS_GPU_PARAMS_H_

#include <algorithm>
#include <bit>

#include "kernels/cast.h"

namespace bufsrv::kernels {

// The widest access that a thread can make.
inline constexpr int kVectorBytes = 16;
// The least that the caches and device memory read or write.
inline constexpr int kSector = 32;
// How many elements before its row or run a vector can start.
inline constexpr int kMaxLead = 128;
inline constexpr int kWarp = 32;
inline constexpr int kBanks = 32;  // of shared memory, each a word wide
inline constexpr int kMaxThreads = 256;
// The shared memory that a block gets without asking, and what every supported GPU gives if asked.
inline constexpr int kUnaskedSharedBytes = 48 << 10;
inline constexpr int kMaxSharedBytes = 64 << 10;
inline constexpr int kReservedSharedBytes = 1 << 10;  // what CUDA adds for each block
// A table of up to this size travels in the kernel's parameters, and is read from shared memory.
inline constexpr int kInlineTableBytes = 512;
// A table of scales is followed by a copy of its first entries, so that a vector never wraps.
inline constexpr int kTableOverhang = kVectorBytes - 1;

// How many such blocks fit on a multiprocessor that has room for `most_threads` and `most_bytes`.
inline int64_t BlocksAtOnce(int64_t threads, int64_t shared_bytes, int64_t most_threads,
                            int64_t most_bytes) {
  return std::min(most_threads / threads, most_bytes / (shared_bytes + kReservedSharedBytes));
}

// The upper half of the product.
BUFSRV_INLINE uint32_t MultiplyHigh(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return static_cast<uint32_t>(uint64_t{a} * b >> 32);
#endif
}

// Divides numbers below 2^31 with one multiplication.
class Divider {
 public:
  Divider() = default;
  explicit Divider(int64_t divisor)
      : divisor_(static_cast<uint32_t>(divisor)),
        shift_(std::bit_width(divisor_ - 1)),
        magic_(static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor_) << 32) / divisor_ + 1)) {
  }

  BUFSRV_INLINE uint32_t divisor() const { return divisor_; }
  BUFSRV_INLINE uint32_t Quotient(uint32_t n) const {
    return (MultiplyHigh(n, magic_) + n) >> shift_;
  }
  // Returns the remainder, and leaves the quotient in `n`.
  BUFSRV_INLINE uint32_t Split(uint32_t& n) const {
    const uint32_t whole = n;
    n = Quotient(whole);
    return whole - n * divisor_;
  }

 private:
  uint32_t divisor_ = 1;
  uint32_t shift_ = 0;
  uint32_t magic_ = 1;
};

struct Launch {
  uint32_t blocks;
  uint32_t items;
  uint32_t threads;
  uint32_t shared_bytes;
};

// The dimensions that a kernel does not treat specially, the innermost first.
struct Grid {
  struct Axis {
    Divider size;
    uint32_t position;
    int64_t src;
    int64_t dst;
  };
  int rank;
  Axis axes[17];  // kMaxRank, and one more for the pieces of a split element
};

// Which tile each block takes. Blocks go across a group of tiles, then along the runs, and then to
// the next group. So tiles that share sectors on either side run at about the same time.
class TileOrder {
 public:
  struct Tile {
    uint32_t along;
    uint32_t across;  // in the last group, this may be past the last tile
  };

  TileOrder() = default;
  // The groups are equal, and have at most `group` tiles across.
  TileOrder(int64_t along, int64_t across, int64_t group)
      : along_(along),
        groups_(CeilDiv(across, group)),
        members_(CeilDiv<int64_t>(across, groups_.divisor())) {}

  uint32_t tiles_along() const { return along_.divisor(); }
  // For each cell of the Grid.
  uint32_t blocks() const { return along_.divisor() * groups_.divisor() * members_.divisor(); }

  // Returns a block's tile, and leaves its cell in `block`.
  BUFSRV_INLINE Tile Split(uint32_t& block) const {
    const uint32_t member = members_.Split(block);
    const uint32_t along = along_.Split(block);
    return {along, groups_.Split(block) * members_.divisor() + member};
  }

 private:
  Divider along_;
  Divider groups_;
  Divider members_;
};

struct Scaling {
  // How the entry changes from one element of a row or run to the next.
  enum class Pattern : uint8_t { kConstant, kPeriod3, kPeriod4, kEveryElement, kAny };

  Pattern pattern;
  Divider repeat;
  Divider entries;
  uint32_t bias;          // a multiple of the period that makes any kernel's positions non-negative
  uint32_t item_step;     // 1 if each item of a stack has its own entry
  uint32_t inline_words;  // 0 if the table is in device memory
  const void* table;
  alignas(16) uint32_t words[kInlineTableBytes / 4];
};

struct Common {
  const std::byte* src;
  std::byte* dst;
  // No byte outside [src + src_begin, src + src_end) may be read.
  int64_t src_begin;
  int64_t src_end;
  // A stack's items go along the grid's y. Item i is item_src[i] and i * item_dst bytes further on.
  const int64_t* item_src;
  int64_t item_dst;
  Cast cast;
  Grid grid;
  Scaling scaling;
};

// Each thread writes one of the words to `dst`. A kernel's parameters may have 4 KiB.
struct ParcelParams {
  uint64_t* dst;
  uint64_t words[511];
};

struct ElementParams {
  Common common;
  uint32_t count;
};

struct RowParams {
  Common common;
  uint32_t length;  // of a row, in elements
  Divider vectors;  // in a row
  uint32_t count;   // of vectors in all
  uint32_t blocks;
  bool flat;  // there is one row, and both sides are aligned
};

// A tile has three coordinates. A *run* is contiguous in the destination: its elements go pixel by
// pixel, and within a pixel channel by channel. Often there is just one channel.
enum Coordinate : uint8_t { kChannel, kPixel, kRun, kCoordinates };

inline constexpr uint32_t kBankBytes = 128;  // a row of all the banks of shared memory
inline constexpr uint32_t kNoSkew = 31;

enum class TileLoad : uint8_t { kPlain, kPrefetching, kThroughL1 };

struct TileParams {
  Common common;
  Divider channels;
  uint32_t channel_magic;  // n * channel_magic >> 20 is n / channels, for small n
  uint32_t length;         // of a run, in elements
  uint32_t runs;
  // The runs may go along two axes that are one in the source. The first is the inner.
  Divider inner_runs;
  int64_t run_dst[2];
  uint32_t run_position[2];

  uint32_t tile_length;
  uint32_t tile_runs;
  TileOrder order;
  // A tile's part of a run starts up to this many elements early, where the destination is aligned.
  // So stores are whole vectors at any alignment. One less than a power of two.
  uint32_t lead;
  // 2^lane_bits neighbouring threads write next to each other. Such groups spread over `run_slots`
  // runs, and then `ways` times along them.
  uint32_t lane_bits;
  Divider run_slots;
  uint32_t ways;

  // The tile is read as *lines* of adjacent bytes. A coordinate either lies within a line, and has
  // the same stride in shared memory as in the source, or is one of two that count lines.
  int64_t src[kCoordinates];
  int32_t shared[kCoordinates];
  uint8_t within_line[kCoordinates];
  struct Lines {
    Coordinate coordinate;  // kCoordinates if unused
    int32_t shared;
    int64_t src;
  } lines[2];
  // A tile's vectors lie within these bytes from the start of its first line.
  int64_t reach_begin;
  int64_t reach_end;
  Divider line_threads;  // how many threads read a line together
  uint32_t lines_at_once;
  TileLoad load;
  // The lines go by channel and then by pixel, and a tile has only some of its first and last
  // pixel.
  bool trims_pixels;
  // Shared memory has room for the elements before and after the runs that vectors cover.
  bool pads_runs;
  // Shared memory skips one vector after every 2^skew bytes, to spread threads over its banks.
  uint32_t skew;
  // In place of a skew, vectors swap places within each row of banks, so that cache lines arrive
  // whole. Needs a plain copy, one channel, and each destination vector to come from one block of
  // 2^skew bytes.
  bool swizzled;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_PARAMS_H_
