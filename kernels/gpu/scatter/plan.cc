// Plans the scatter kernel.
#include <array>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "kernels/gpu/scatter/roles.h"

namespace bufsrv::kernels {
namespace {

// A block's most shared memory, tables included. Three such blocks leave L1 large enough.
constexpr int64_t kMostBytes = 62 << 10;
static_assert(kMostBytes <= kMaxSharedBytes);

// Cuts `size` into equal tiles of at most `most`, a multiple of `unit` if that fits. Each overlaps
// the one before it by `margin`.
Chain Cut(int64_t size, int64_t most, int64_t unit, int64_t margin = 0) {
  int64_t count = size;
  if (most < size) {
    if (most / unit * unit <= margin) unit = 1;
    const int64_t tiles = CeilDiv(size - margin, most / unit * unit - margin);
    count = RoundUp(CeilDiv(size - margin, tiles) + margin, unit);
  }
  return {static_cast<uint32_t>(size), static_cast<uint32_t>(count),
          static_cast<uint32_t>(count == size ? size : count - margin)};
}

// The fewest steps of `stride` that make a multiple of `unit`.
int64_t StepsTo(int64_t unit, int64_t stride) { return unit / std::gcd(unit, stride); }

// One way to cut the work into tiles.
class Tiling {
 public:
  // Lines get up to `extension` steps of Roles::next. `roles` must outlive this.
  Tiling(const Roles& roles, const ScatterSizes& sizes, int64_t extension)
      : roles_(&roles), sizes_(sizes), line_step_(roles.line.Elements() * sizes.from) {
    const int64_t unit = roles.src_bits % kSector == 0 ? StepsTo(kSector, line_step_) : 1;
    const Chain cut = Cut(roles.Reach(), extension, unit);
    extension_ = roles.AlongIsInLine() ? extension : cut.count;
    if (!roles.across.empty()) across_ = cut;
    if (roles.has_pieces) pieces_ = cut.tiles();
    runs_ = roles.runs.Elements() * across_.count;
  }

  // Sizes the runs for tiles of about `bytes`. Returns false if the tiling is not worth weighing.
  bool CutAlong(int64_t bytes, int64_t most_threads, bool has_margin) {
    most_threads_ = most_threads;
    const int64_t stride = roles_->along_dst();
    const int64_t size = roles_->along.Elements();
    const int64_t most = std::max<int64_t>(bytes * sizes_.widening / (runs_ * stride), 1);
    const int64_t margin = has_margin ? CeilDiv<int64_t>(kSector - sizes_.to, stride) : 0;
    if (has_margin && (most >= size || most < 2 * margin)) return false;
    if (roles_->AlongIsInLine()) extension_ = std::min({extension_, size, most});
    const int64_t lines_per_step = pieces_ * roles_->others.Elements();
    int64_t unit = StepsTo(sizes_.lines, lines_per_step) * AlongStep();
    if (unit > most) unit = 1;
    if (!has_margin && roles_->dst_bits % kSector == 0) {
      const int64_t aligned = StepsTo(kSector, stride);
      unit = std::lcm(unit, aligned) <= most ? std::lcm(unit, aligned) : aligned;
    }
    along_ = Cut(size, most, unit, margin);
    if (roles_->AlongIsInLine()) extension_ = std::min<int64_t>(extension_, along_.count);

    loads_ = CeilDiv<int64_t>(line_step_ * extension_ / sizes_.from, sizes_.per_load);
    lines_ = RoundUp<int64_t>(lines_per_step * CeilDiv<int64_t>(along_.count, AlongStep()),
                              sizes_.lines);
    pitch_ = along_.count * stride / sizes_.widening;
    if (roles_->IsTransposition()) {
      // A pitch of an odd number of stores meets no bank conflicts.
      const int64_t vector = std::min(sizes_.batch * sizes_.held, kVectorBytes);
      pitch_ = (lines_ * sizes_.held / vector | 1) * vector;
    }
    return line_step_ * extension_ >= kVectorBytes;
  }

  // Picks the runs' padding and the words' rotation that give the fewest bank conflicts. Before
  // this call, Estimate() assumes no conflicts.
  void SpreadOverBanks() {
    if (roles_->IsTransposition()) return;
    constexpr int kPaddings = 8;
    Tiling tried = *this;
    const int64_t unpadded = pitch_;
    conflicts_ = kWarp + 1;
    for (const uint32_t mask : {0U, 2U, 3U}) {
      if (mask != 0 && (sizes_.per_load == 1 || mask % sizes_.from != 0)) return;
      for (int64_t padding = 0; padding < (runs_ == 1 ? 1 : kPaddings); ++padding) {
        tried.pitch_ = unpadded + padding * sizes_.held;
        tried.turn_mask_ = mask;
        tried.conflicts_ = tried.CountConflicts();
        if (tried.conflicts_ < conflicts_) *this = tried;
        if (conflicts_ <= (sizes_.held == 8 ? 2 : 1)) return;
      }
    }
  }

  int64_t SharedBytes() const {
    const int64_t slots = roles_->IsTransposition() ? loads_ * sizes_.per_load : runs_;
    // The vector after a run's last is read too.
    return TileOffset() + slots * pitch_ + kVectorBytes;
  }

  Cost Estimate(const CostFactors& k, bool casts) const {
    const Occupancy occupancy(Threads(), SharedBytes());
    return {MemoryCost(k, occupancy), InstructionCost(k, occupancy, casts)};
  }

  void Fill(const Tuning& tuning, Plan& plan) const {
    auto& p = plan.params.emplace<ScatterParams>();
    p.along = along_;
    p.across = across_;
    p.order = TileOrder(along_.tiles(), across_.tiles(), tuning.scatter_group);
    FillLines(p);
    FillRuns(p);
    p.line_table = LineTableOffset();
    p.run_table = RunTableOffset();
    p.tile = TileOffset();
    plan.launch.blocks = FillGrid(roles_->grid, p.common.grid) * p.order.blocks();
    plan.launch.threads = Threads();
    plan.launch.shared_bytes = SharedBytes();
  }

 private:
  int64_t AlongStep() const { return roles_->AlongIsInLine() ? extension_ : 1; }

  bool IsAligned() const {
    const int64_t bits = roles_->dst_bits | (along_.step | along_.size) * roles_->along_dst();
    return bits % kSector == 0 && along_.margin() == 0;
  }

  bool LinesStraddle() const {
    int64_t steps = 0;  // the OR of where lines start in Roles::next; the last ones move back
    if (extension_ < roles_->Reach()) steps |= extension_ | roles_->Reach();
    if (roles_->AlongIsInLine()) steps |= along_.count | along_.step;
    return (roles_->src_bits | steps * line_step_) % 4 != 0;
  }

  int64_t LineTableOffset() const {
    if (roles_->IsTransposition()) return 0;
    return RoundUp<int64_t>(4 * loads_ * sizes_.per_load, kVectorBytes);
  }
  int64_t RunTableOffset() const { return LineTableOffset() + 8 * lines_; }
  int64_t TileOffset() const {
    return RoundUp<int64_t>(RunTableOffset() + 8 * runs_, kVectorBytes);
  }

  int64_t Items() const { return loads_ * lines_ / sizes_.lines; }  // see ScatterReader::Scatter()
  int64_t Rounds() const { return CeilDiv(Items(), most_threads_); }
  // The fewest threads that need no more than Rounds().
  int64_t Threads() const { return RoundUp<int64_t>(CeilDiv(Items(), Rounds()), kWarp); }

  // What the average tile writes.
  double RunBytes() const { return Ratio(along_.size * roles_->along_dst(), along_.tiles()); }
  double Elements() const {
    return RunBytes() / sizes_.to * Ratio(roles_->runs.Elements() * across_.size, across_.tiles());
  }

  double MemoryCost(const CostFactors& k, const Occupancy& occupancy) const {
    const double traffic = sizes_.from + sizes_.to;
    const double fetched =
        Ratio(runs_ * along_.count * roles_->along_dst(), sizes_.to) / Elements();
    const int64_t line_bytes = line_step_ * (roles_->has_pieces        ? roles_->Reach()
                                             : roles_->AlongIsInLine() ? along_.count
                                                                       : extension_);
    const double line_waste =
        (roles_->src_bits | line_bytes) % kSector == 0 ? k.scatter_line : k.scatter_unaligned_line;
    // The share of runs that end within a sector.
    const double ragged = If(!IsAligned(), Ratio(1, along_.margin() != 0 ? along_.tiles() : 1));
    const double run_waste = k.scatter_run + If(!IsAligned(), k.scatter_unaligned_run) +
                             k.scatter_partial_sector * ragged;
    return sizes_.from *
               (k.scatter_read + k.scatter_fetch * fetched + Ratio(line_waste, line_bytes)) +
           sizes_.to * (k.scatter_write + run_waste / RunBytes()) +
           traffic * (If(occupancy.CrowdsOutL1(), k.scatter_small_l1) +
                      k.scatter_tile_size * traffic * Elements());
  }

  double InstructionCost(const CostFactors& k, const Occupancy& occupancy, bool casts) const {
    const double each = k.scatter_element +
                        If(LinesStraddle(), k.scatter_straddle / sizes_.per_load) +
                        If(!roles_->IsTransposition(),
                           k.scatter_single_store + k.scatter_conflict * conflicts_ +
                               k.scatter_short_line * std::max(Ratio(kWarp, loads_) - 1, 0.0));
    const double tile = each * static_cast<double>(loads_ * sizes_.per_load * lines_) +
                        k.scatter_latency * Ratio(Rounds(), occupancy.blocks());
    const double casting =
        If(casts, std::max(sizes_.from, sizes_.to) == 8 ? k.scatter_cast_64 : k.scatter_cast);
    return tile / Elements() + k.scatter_store * sizes_.to + casting;
  }

  // See ScatterParams::line_shared.
  Digits Places() const {
    Digits places = {};
    int64_t run_stride = pitch_;
    for (const Axis* axis : roles_->line) {
      const bool counts_runs = roles_->runs.Has(axis);
      places.Append(axis->dim.size, counts_runs ? run_stride : axis->dim.dst / sizes_.widening);
      if (counts_runs) run_stride *= axis->dim.size;
    }
    if (const Axis* const next = roles_->next) {
      places.Append(extension_,
                    roles_->across.empty() ? next->dim.dst / sizes_.widening : run_stride);
    }
    return places;
  }

  // Returns the degree of the bank conflict when the first warp stores one element a thread.
  int CountConflicts() const {
    const Digits places = Places();
    std::array<int32_t, kBanks> last_word;
    last_word.fill(-1);
    std::array<int, kBanks> turns = {};
    for (uint32_t load = 0; load < std::min<int64_t>(loads_, kWarp); ++load) {
      const int32_t word =
          places.Offset(load * sizes_.per_load + ScatterTurn(turn_mask_, load) / sizes_.from) / 4;
      if (std::exchange(last_word[word % kBanks], word) != word) ++turns[word % kBanks];
    }
    return *std::max_element(turns.begin(), turns.end());
  }

  void FillLines(ScatterParams& p) const {
    p.line_length = line_step_ * extension_ / sizes_.from;
    p.line_loads = Divider(loads_);
    p.line_step = line_step_;
    p.lines_straddle = LinesStraddle();
    p.is_transposition = roles_->IsTransposition();
    p.turn_mask = turn_mask_;
    p.line_shared = Places();
    p.lines = lines_;
    p.pieces = Divider(pieces_);
    if (roles_->has_pieces) {
      p.piece_length = extension_;
      p.last_piece = roles_->Reach() - extension_;
      p.piece_dst = roles_->next->dim.dst;
    }
    p.others = Divider(roles_->others.Elements());
    p.others_src = roles_->others.Strides(&Dim::src);
    p.others_dst = roles_->others.Strides(&Dim::dst);
    p.along_step = AlongStep();
    p.along_src = roles_->along.Strides(&Dim::src);
    p.along_dst = roles_->along_dst();
  }

  void FillRuns(ScatterParams& p) const {
    p.runs_per_across = roles_->runs.Elements();
    p.run_dst = roles_->runs.Strides(&Dim::dst);
    for (const Axis* axis : roles_->across) p.run_dst.Append(axis->dim.size, axis->dim.dst);
    p.run_pitch = pitch_;
    const int64_t sectors = std::max<int64_t>(along_.count * roles_->along_dst() / kSector, 1);
    p.run_vectors = Divider(sectors * kSector / kVectorBytes);
    p.is_aligned = IsAligned();
  }

  const Roles* roles_;
  ScatterSizes sizes_;
  int64_t line_step_;
  int64_t extension_;
  Chain along_ = {1, 1, 1};
  Chain across_ = {1, 1, 1};
  int64_t pieces_ = 1;
  int64_t runs_;
  int64_t loads_ = 0;  // in a line
  int64_t lines_ = 0;
  int64_t pitch_ = 0;
  int64_t most_threads_ = 0;
  uint32_t turn_mask_ = 0;
  int conflicts_ = 1;
};

// Calls visit(tiling) for lines and tiles of several sizes, with and without a margin.
template <typename Visit>
void ForEachTiling(const Roles& roles, const ScatterSizes& sizes, int64_t most_bytes, Visit visit) {
  constexpr int64_t kShortestLine = 64;
  int64_t extension = 0;
  for (int64_t bytes = kShortestLine; bytes <= kLongestLine && extension < roles.Reach();
       bytes *= 2) {
    const int64_t longer = std::max<int64_t>(bytes / sizes.from / roles.line.Elements(), 1);
    if (std::exchange(extension, longer) == longer) continue;
    const Tiling uncut(roles, sizes, extension);
    for (const bool has_margin : {false, true}) {
      for (const int64_t sixths : {2, 3, 4, 6}) {
        // Only three of the largest fit on a multiprocessor, so each may have more threads.
        const int64_t threads = sixths == 6 ? kMaxScatterThreads : kMaxThreads;
        Tiling tiling = uncut;
        if (tiling.CutAlong(most_bytes / 6 * sixths, threads, has_margin)) visit(tiling);
      }
    }
  }
}

bool CanScatter(const Work& work) {
  int64_t src = 0;
  int64_t dst = 0;
  for (const Axis& axis : work.axes) {
    src += std::abs(axis.dim.src) * (axis.dim.size - 1);
    dst += axis.dim.dst * (axis.dim.size - 1);
  }
  constexpr int64_t kLongestSpan = INT32_MAX - 2 * kSector;
  return work.scales <= 1 && work.axes.size() <= Digits::kMost && std::max(src, dst) < kLongestSpan;
}

}  // namespace

void PlanScatter(const Work& work, const Tuning& tuning, double cost_to_beat, Plan& plan) {
  if (!CanScatter(work)) return;
  const bool casts = work.cast.via != Cast::Via::kBits;
  const ScatterSizes sizes(work.cast.from_size, work.cast.to_size, !casts);
  const std::vector<Roles> all = AllRoles(work, kMostBytes / sizes.held);
  const auto total = [&](const Tiling& tiling) {
    return tiling.Estimate(tuning.factors, casts).Total();
  };
  std::vector<std::pair<double, Tiling>> found;
  for (const Roles& roles : all) {
    ForEachTiling(roles, sizes, tuning.scatter_bytes, [&](Tiling& tiling) {
      // SpreadOverBanks() is slow, so first drop a tiling that is already too large or too costly.
      if (tiling.SharedBytes() > kMostBytes || total(tiling) >= cost_to_beat) return;
      tiling.SpreadOverBanks();
      const double cost = total(tiling);
      if (tiling.SharedBytes() > kMostBytes || cost >= cost_to_beat) return;
      found.emplace_back(cost, tiling);
      if (!tuning.scatter_rank) cost_to_beat = cost;
    });
  }
  if (found.empty()) return;
  const auto chosen = found.begin() + tuning.scatter_rank.value_or(0) % std::ssize(found);
  std::nth_element(found.begin(), chosen, found.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  chosen->second.Fill(tuning, plan);
  if (tuning.on_estimate) {
    tuning.on_estimate([&](const CostFactors& k) { return chosen->second.Estimate(k, casts); });
  }
}

}  // namespace bufsrv::kernels
