// Plans the tile kernel.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "kernels/gpu/tile_kernel.h"
#include "kernels/gpu/work.h"

namespace bufsrv::kernels {
namespace {

constexpr int64_t kCacheLine = 128;

// Measured on an H200.
constexpr int kTileTraffic = 32 << 10;    // the bytes that a tile reads and writes
constexpr int kThreadTraffic = 256;       // the least of them for each thread
constexpr int kTileGroup = 8;             // see TileOrder
constexpr int64_t kTileBytes = 58 << 10;  // the most shared memory for a tile's lines
constexpr int64_t kSpareBytes = 6 << 10;  // beyond that, for skew and padding
constexpr int64_t kSmallestTile = 128;    // in elements
constexpr int64_t kFewChannels = 128;
constexpr int64_t kMaxChannels = 1000;  // for which TileParams::channel_magic is exact

int64_t PowerOfTwoUpTo(int64_t value) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(value, 1)));
}

class TilePlanner {
 public:
  TilePlanner(const Work& work, TileParams& params)
      : work_(work),
        from_(work.cast.from_size),
        to_(work.cast.to_size),
        vector_(kVectorBytes / to_),
        is_bits_(work.cast.via == Cast::Via::kBits),
        at_once_(TileVectorsAtOnce(work.cast.to_size, is_bits_)),
        outer_(work.axes),
        p_(params) {
    ChooseCoordinates();
    dst_bits_ = work.dst_bits | StrideBits(outer_, &Dim::dst) | p_.run_dst[0] | p_.run_dst[1];
    // Tiles that share a sector of the destination are slow. Short runs are not cut into tiles.
    const int64_t alignment = p_.length * to_ > 4 * kCacheLine ? kSector : kVectorBytes;
    if (dst_bits_ % alignment != 0) p_.lead = kSector / to_ - 1;
  }

  // Finds the largest tile of at most `elements` that fits in shared memory.
  bool Fit(int64_t elements) {
    // A larger tile rereads less: the lead, and the sectors at the ends of its lines.
    if (IsWide() ? p_.lead != 0 || p_.channels.divisor() == 1
                 : HasManyChannels() && to_ > 1 && !HasShortRuns()) {
      elements *= 2;
    }
    for (; elements >= kSmallestTile; elements /= 2) {
      ChooseShape(elements);
      ShareOut();
      if (!ChooseLines()) return false;
      if (LayOutLines(0) <= kTileBytes) return true;
    }
    return false;
  }

  // Tries paddings and skews until a warp's reads meet few enough bank conflicts.
  void SpreadOverBanks() {
    p_.swizzled = is_bits_ && IsWide() && counts_[kChannel] == 1 && p_.lead == 0 &&
                  p_.within_line[kPixel] == 0 && LinesStartAligned() && line_bytes_ >= kBankBytes &&
                  line_bytes_ == PowerOfTwoUpTo(line_bytes_);
    if (p_.swizzled) {
      p_.skew = std::countr_zero<uint64_t>(line_bytes_ * vector_);
      shared_bytes_ = kInlineTableBytes + LayOutLines(0);
      return;
    }
    // Wider elements need fewer reads for the same traffic, so they tolerate more bank conflicts.
    // Narrow elements with unaligned vectors or short runs tolerate the fewest.
    const bool is_tight = to_ <= 2 && (IsWide() ? p_.lead != 0 : HasShortRuns());
    const int tolerable = static_cast<int>(from_ + to_) * (is_tight ? 1 : 2);
    read_cost_ = INT32_MAX;
    std::pair<int64_t, uint32_t> best = {0, kNoSkew};
    const int64_t paddings = p_.lines[0].coordinate == kCoordinates ? 1 : 4;
    for (const uint32_t skew : {kNoSkew, 13U, 12U, 11U, 10U, 9U, 8U, 7U}) {
      for (int64_t padding = 0; padding < paddings && read_cost_ > tolerable; ++padding) {
        p_.skew = skew;
        if (SharedBytes(padding) > kTileBytes + kSpareBytes) break;
        if (const int cost = ReadCost(/*lead=*/0); cost < read_cost_) {
          read_cost_ = cost;
          best = {padding, skew};
        }
      }
    }
    p_.skew = best.second;
    shared_bytes_ = SharedBytes(best.first);
    // Leads can bring runs onto the same banks again, but a few such conflicts cost nothing.
    constexpr int kHarmless = 4;
    if (p_.lead != 0) read_cost_ = std::max(read_cost_, ReadCost(p_.lead) - kHarmless);
  }

  // Returns how many blocks there are.
  uint32_t FillInGrid() {
    p_.load = ChooseLoad();
    p_.reach_begin = -kVectorBytes;
    p_.reach_end = line_bytes_ + kVectorBytes;
    for (const auto& lines : p_.lines) {
      if (lines.coordinate == kCoordinates) break;
      (lines.src < 0 ? p_.reach_begin : p_.reach_end) +=
          lines.src * (counts_[lines.coordinate] - 1);
    }
    const int64_t along = CeilDiv<int64_t>(p_.length + p_.lead, p_.tile_length);
    // Where the runs are short, L2 still has the shared sectors when the next tiles come.
    constexpr int64_t kManyTiles = 512;
    const bool groups = IsWide() && !LinesStartAligned(kSector) && along > kManyTiles;
    p_.order = TileOrder(along, CeilDiv(p_.runs, p_.tile_runs), groups ? kTileGroup : 1);
    return FillGrid(outer_, p_.common.grid) * p_.order.blocks();
  }

  // The plan must be finished.
  Cost Estimate(const CostFactors& k, uint32_t blocks) const {
    return {MemoryCost(k), InstructionCost(k, Ratio(work_.elements, blocks))};
  }

  uint32_t threads() const { return threads_; }
  uint32_t shared_bytes() const { return shared_bytes_; }
  int64_t tile_elements() const {
    return int64_t{std::min(p_.tile_length, p_.length)} * p_.tile_runs;
  }

 private:
  // Whether it is a transposition with many runs, as opposed to one of a few channels, or none.
  bool IsWide() const { return p_.runs > 4 && std::abs(p_.src[kRun]) < std::abs(p_.src[kPixel]); }

  bool HasShortRuns() const { return p_.length * to_ < 6 * kCacheLine; }
  bool HasManyChannels() const { return p_.channels.divisor() >= 16; }
  // Whether it is a transposition whose source fills shared memory, and leaves little to write.
  bool ShrinksMuch() const { return IsWide() && from_ >= 4 * to_; }

  Occupancy occupancy() const { return {threads_, shared_bytes_}; }

  // L1 merges the requests for a sector that vectors share, if L1 is large enough.
  TileLoad ChooseLoad() const {
    if (!LinesStartAligned(kSector) && !occupancy().CrowdsOutL1()) return TileLoad::kThroughL1;
    return IsWide() && line_bytes_ < 2 * kCacheLine ? TileLoad::kPrefetching : TileLoad::kPlain;
  }

  double MemoryCost(const CostFactors& k) const {
    const double crowding = If(occupancy().CrowdsOutL1(), k.tile_small_l1);
    const double reads =
        k.tile_read + If(!LinesStartAligned(kCacheLine), Ratio(k.tile_unaligned_line, line_bytes_));
    const bool shares_sectors = p_.lead == 0 && dst_bits_ % kSector != 0;
    const double writes = k.tile_write + If(dst_bits_ % kCacheLine != 0, k.tile_unaligned_write) +
                          If(IsWide(), k.tile_wide_write) +
                          (shares_sectors ? k.tile_shared_sector_run : k.tile_run) *
                              Ratio(p_.order.tiles_along(), p_.length * to_);
    return work_.cast.from_size * (reads + crowding) + work_.cast.to_size * (writes + crowding);
  }

  // `elements` is what the average tile writes.
  double InstructionCost(const CostFactors& k, double elements) const {
    const double casting = If(!is_bits_, std::max(from_, to_) == 8 ? k.tile_cast_64 : k.tile_cast);
    const double conflicts = std::max(read_cost_ - 2 * work_.cast.to_size - 2, 0);
    const double each = k.tile_element + casting + k.tile_conflict * conflicts +
                        If(counts_[kChannel] > 4, k.tile_many_channels) +
                        If(p_.lead != 0 && IsWide() && to_ == 1, k.tile_unaligned_byte);
    const double tile = each * static_cast<double>(passes_ * threads_ * at_once_ * vector_) +
                        Ratio(k.tile_latency, occupancy().blocks());
    const double ends =
        If(p_.lead != 0,
           Ratio(p_.pads_runs ? k.tile_padded_ends : k.tile_unpadded_ends, p_.length * to_));
    return tile / elements + ends;
  }

  // Whether rows that follow each other in the destination become the channels of one long run.
  bool HasChannels() const {
    const Dim inner = outer_[0].dim;
    if (outer_.size() == 1 || outer_[1].dim.dst != inner.size * to_) return false;
    const Dim next = outer_[1].dim;
    // Rows of whole cache lines are better as runs, unless that leaves a tile too little to do.
    if (next.dst % kCacheLine == 0) {
      return inner.size <= kFewChannels &&
             inner.size * next.size * (from_ + to_) < kTileTraffic / 2;
    }
    if (inner.size <= kFewChannels || next.dst <= 2 * kCacheLine) return true;
    // Longer rows would fill their tiles badly, but a tile can have all of few pixels only if its
    // lines run along another axis.
    return inner.size <= kMaxChannels &&
           std::min(std::abs(inner.src), std::abs(next.src)) >= 8 * kCacheLine;
  }

  // The runs go along whichever other axis is nearest in the source.
  void ChooseCoordinates() {
    const bool interleaved = HasChannels();
    const Axis channel = interleaved ? Take(outer_, outer_.begin()) : kNoAxis;
    const Axis pixel = Take(outer_, outer_.begin());
    const Axis run = Take(outer_, NearestInSource(outer_));
    // If that is short, the axis that continues it in the source makes the lines longer.
    const int64_t run_bytes = run.dim.size * run.dim.src;
    const Axis outer_run =
        Take(outer_, std::find_if(outer_.begin(), outer_.end(), [&](const Axis& axis) {
               return axis.dim.src == run_bytes && std::abs(run_bytes) < 8 * kCacheLine;
             }));

    pixels_ = pixel.dim.size;
    p_.channels = Divider(channel.dim.size);
    p_.channel_magic = (1 << 20) / channel.dim.size + 1;
    p_.length = channel.dim.size * pixels_;
    p_.runs = run.dim.size * outer_run.dim.size;
    p_.inner_runs = Divider(run.dim.size);
    p_.run_dst[0] = run.dim.dst;
    p_.run_dst[1] = outer_run.dim.dst;
    p_.run_position[0] = run.position;
    p_.run_position[1] = outer_run.position;
    p_.src[kChannel] = channel.dim.src;
    p_.src[kPixel] = pixel.dim.src;
    p_.src[kRun] = run.dim.src;
  }

  void ChooseShape(int64_t elements) {
    const int64_t whole =
        RoundUp<int64_t>(p_.length + p_.lead, std::max<int64_t>(vector_, p_.lead + 1));
    // More adjacent lanes give more bandwidth. Fewer meet fewer bank conflicts, which matter for
    // narrow elements, and leave a transposed tile wider.
    int lane_bits = 3;
    const bool casts_down = !is_bits_ && to_ <= from_;
    if (HasShortRuns() || (IsWide() && (casts_down || (to_ < 4 && p_.lead == 0)))) {
      --lane_bits;
    } else if (!IsWide() || (is_bits_ && to_ == 4 && p_.lead == 0)) {
      ++lane_bits;
    }
    p_.lane_bits =
        std::min<int>(static_cast<int>(std::bit_width<uint64_t>(whole / vector_ - 1)), lane_bits);
    int64_t unit = vector_ << p_.lane_bits;
    if (whole >= 4 * unit) unit *= at_once_;
    // Whole pixels, so that no cache line of the source is read by two tiles.
    const int64_t channels = p_.channels.divisor();
    if (!IsWide() && 2 * std::lcm(unit, channels) <= std::min(elements, whole)) {
      unit = std::lcm(unit, channels);
    }

    int64_t runs = 1;
    if (const int64_t stride = std::abs(p_.src[kRun]); stride < std::abs(p_.src[kPixel])) {
      // A transposition: make lines and runs about equally long in bytes.
      const int64_t square = elements * to_ / std::max(stride, from_);
      runs = PowerOfTwoUpTo(
          std::min<int64_t>(std::llround(std::sqrt(2 * square)), 3 * elements / unit / 2));

      if (p_.runs < 2 * runs) runs = p_.runs;
    }
    const int64_t longest = std::max(elements / runs / unit, int64_t{1}) * unit;
    // Equal tiles, so that the last is not nearly empty.
    p_.tile_length = RoundUp<int64_t>(CeilDiv(whole, CeilDiv(whole, longest)), unit);
    runs = std::min<int64_t>(runs * PowerOfTwoUpTo(elements / runs / p_.tile_length), p_.runs);
    p_.tile_runs = runs;

    const bool whole_pixels = channels == 1 || (p_.lead == 0 && p_.tile_length % channels == 0);
    const int64_t pixels =
        CeilDiv<int64_t>(p_.tile_length + p_.lead, channels) + (whole_pixels ? 0 : 1);
    counts_ = {channels, std::min(pixels, pixels_), runs};
    pixel_step_ = whole_pixels && p_.lead == 0 ? p_.tile_length / channels : 1;
  }

  // Picks the number of threads, and the way to spread them that leaves the fewest idle.
  void ShareOut() {
    int64_t each = kThreadTraffic;
    if (ShrinksMuch()) each /= 2;
    // Casts from 1 byte to 2 have the most instructions per byte, so use fewer threads to set up.
    if (from_ == 1 && to_ == 2 && (p_.runs >= 4 || HasShortRuns() || HasManyChannels())) each *= 2;
    const int64_t affordable = 3 * tile_elements() * (from_ + to_) / each / 2;
    threads_ = std::clamp<int64_t>(PowerOfTwoUpTo(affordable), kWarp, kMaxThreads);
    const int64_t groups = threads_ >> p_.lane_bits;
    const int64_t runs = p_.tile_runs;
    const int64_t stretches = p_.tile_length / vector_ >> p_.lane_bits;
    passes_ = INT64_MAX;
    for (int64_t slots = std::min(runs, groups);
         slots >= std::min<int64_t>(runs, kWarp >> p_.lane_bits); --slots) {
      const int64_t passes = CeilDiv(runs, slots) * CeilDiv(stretches, groups / slots * at_once_);
      if (passes >= passes_) continue;
      passes_ = passes;
      p_.run_slots = Divider(slots);
      p_.ways = groups / slots;
    }
    threads_ = RoundUp<int64_t>(p_.run_slots.divisor() * p_.ways << p_.lane_bits, kWarp);
  }

  // In order of source stride, each coordinate joins the line if it leaves no gap of a sector.
  bool ChooseLines() {
    std::array order = {kChannel, kPixel, kRun};
    std::sort(order.begin(), order.end(), [&](Coordinate a, Coordinate b) {
      return std::abs(p_.src[a]) < std::abs(p_.src[b]);
    });
    line_bytes_ = from_;
    size_t used = 0;
    for (auto& lines : p_.lines) lines = {kCoordinates, 0, 0};
    for (const Coordinate c : order) {
      const int64_t stride = counts_[c] > 1 ? p_.src[c] : 0;
      p_.within_line[c] = std::abs(stride) < line_bytes_ + kSector ? 1 : 0;
      if (p_.within_line[c] != 0) {
        line_bytes_ += std::abs(stride) * (counts_[c] - 1);
        p_.shared[c] = static_cast<int32_t>(stride);
      } else if (line_bytes_ < kVectorBytes || used == std::size(p_.lines)) {
        return false;
      } else {
        p_.lines[used++] = {c, 0, stride};
      }
    }
    p_.pads_runs =
        p_.lead != 0 && counts_[kChannel] == 1 && used == 1 && p_.lines[0].coordinate == kPixel;
    // Threads spread over the first kind of line, so there should be many of those.
    constexpr int64_t kManyChannels = 8;
    p_.trims_pixels = used == 2 && p_.within_line[kRun] != 0 && counts_[kChannel] >= kManyChannels;
    if (p_.trims_pixels
            ? p_.lines[0].coordinate != kChannel
            : used == 2 && counts_[p_.lines[0].coordinate] < counts_[p_.lines[1].coordinate]) {
      std::swap(p_.lines[0], p_.lines[1]);
    }
    return true;
  }

  bool LinesStartAligned(int64_t alignment = kVectorBytes) const {
    int64_t bits = work_.src_bits | StrideBits(outer_, &Dim::src);
    if (counts_[kPixel] < pixels_ || p_.lead != 0 || p_.tile_length < p_.length) {
      bits |= p_.src[kPixel] * pixel_step_;
    }
    if (counts_[kRun] < p_.runs) bits |= p_.src[kRun] * counts_[kRun];
    for (const Coordinate c : {kChannel, kPixel, kRun}) {
      bits |= p_.within_line[c] == 0 ? p_.src[c] : p_.shared[c] < 0 ? 1 : 0;
    }
    return bits % alignment == 0;
  }

  // Returns the bytes that the lines take, before any skew.
  int64_t LayOutLines(int64_t padding) {
    // No vector may hold bytes of two lines.
    int64_t bytes = line_bytes_ + (LinesStartAligned() ? 0 : kVectorBytes - 1);
    p_.line_threads = Divider(std::min(CeilDiv<int64_t>(bytes, kVectorBytes), threads_));
    p_.lines_at_once = threads_ / p_.line_threads.divisor();
    for (auto& lines : p_.lines) {
      if (lines.coordinate == kCoordinates) break;
      const int64_t pitch = bytes + ((lines.src - bytes) & (kVectorBytes - 1)) + padding;
      lines.shared = p_.shared[lines.coordinate] = static_cast<int32_t>(pitch);
      bytes = pitch * counts_[lines.coordinate];
      if (p_.pads_runs) bytes = pitch * (p_.tile_length + p_.lead) + kVectorBytes;
    }
    if (p_.trims_pixels) {
      const int64_t gap = p_.shared[kPixel] - counts_[kChannel] * p_.shared[kChannel];
      bytes = std::min(bytes, int64_t{p_.tile_length + p_.lead} * p_.shared[kChannel] +
                                  counts_[kPixel] * gap + 2 * kVectorBytes);
    }
    return RoundUp<int64_t>(bytes, kVectorBytes);
  }

  uint32_t SharedBytes(int64_t padding) {
    return kInlineTableBytes + Skewed(LayOutLines(padding * kVectorBytes), p_.skew);
  }

  // Returns the summed degree of the bank conflicts in two of the first warp's reads, if each run's
  // vectors start up to `lead` elements early to be aligned.
  int ReadCost(uint32_t lead) const {
    int cost = 0;
    for (const int64_t element : {int64_t{0}, vector_ - 1}) {
      std::array<uint32_t, kWarp> words;
      for (int lane = 0; lane < kWarp; ++lane) {
        const TileVector vector(p_, lane);
        uint32_t outer = vector.run;
        const uint32_t inner = p_.inner_runs.Split(outer);
        const int64_t early = (p_.run_dst[0] * inner + p_.run_dst[1] * outer) / to_ & lead;
        uint32_t pixel = vector.along * vector_ + element + lead - early;
        const uint32_t channel = p_.channels.Split(pixel);
        const uint32_t offset = (1U << 20) + channel * p_.shared[kChannel] +
                                pixel * p_.shared[kPixel] + vector.run * p_.shared[kRun];
        words[lane] = Skewed(offset, p_.skew) / 4;
      }
      std::sort(words.begin(), words.end());
      std::array<int, kBanks> turns = {};
      std::for_each(words.begin(), std::unique(words.begin(), words.end()),
                    [&](uint32_t word) { ++turns[word % kBanks]; });
      cost += *std::max_element(turns.begin(), turns.end());
    }
    return cost;
  }

  const Work& work_;
  const int64_t from_;
  const int64_t to_;
  const int64_t vector_;  // elements in a vector of the destination
  const bool is_bits_;
  const int64_t at_once_;
  Axes outer_;
  TileParams& p_;
  int64_t dst_bits_ = 0;  // tells how the runs are aligned
  int64_t threads_ = 0;
  int64_t passes_ = 0;  // in which a thread writes its vectors
  uint32_t shared_bytes_ = 0;
  int read_cost_ = 0;
  int64_t pixels_ = 0;
  std::array<int64_t, kCoordinates> counts_ = {};  // the most that a tile has
  int64_t pixel_step_ = 1;                         // tiles start on multiples of it
  int64_t line_bytes_ = 0;
};

}  // namespace

std::optional<double> PlanTiles(const Work& work, const Tuning& tuning, Plan& plan) {
  constexpr int64_t kSmallestArray = 2048;  // in elements
  if (work.elements < kSmallestArray) return std::nullopt;
  TilePlanner planner(work, plan.params.emplace<TileParams>());
  if (!planner.Fit(kTileTraffic / (work.cast.from_size + work.cast.to_size)) ||
      planner.tile_elements() < kSmallestTile) {
    return std::nullopt;
  }
  planner.SpreadOverBanks();
  plan.launch.blocks = planner.FillInGrid();
  plan.launch.threads = planner.threads();
  plan.launch.shared_bytes = planner.shared_bytes();
  const auto estimate = [&](const CostFactors& k) {
    return planner.Estimate(k, plan.launch.blocks);
  };
  if (tuning.on_estimate) tuning.on_estimate(estimate);
  return estimate(tuning.factors).Total();
}

}  // namespace bufsrv::kernels
