#include "kernels/gpu/plan.h"

#include <algorithm>
#include <limits>

#include "kernels/gpu/element_kernel.h"
#include "kernels/gpu/row_kernel.h"
#include "kernels/gpu/work.h"

namespace bufsrv::kernels {
namespace {

template <typename Real>
void PackTable(const AffineTable& table, size_t entries, uint32_t* words) {
  for (size_t i = 0; i < entries; ++i) {
    const Affine<double>& entry = table[i % table.size()];
    const Affine<Real> affine = {static_cast<Real>(entry.scale), static_cast<Real>(entry.offset)};
    std::memcpy(words + i * (sizeof affine / sizeof *words), &affine, sizeof affine);
  }
}

Scaling::Pattern ChoosePattern(const Loop& loop, const Plan& plan) {
  using enum Scaling::Pattern;
  int64_t length = 1;  // of the row or run that one Scaler serves
  if (const auto* rows = std::get_if<RowParams>(&plan.params)) length = rows->length;
  if (const auto* tiles = std::get_if<TileParams>(&plan.params)) length = tiles->length;
  const size_t entries = loop.table.size();
  if (entries == 1 || loop.repeat % length == 0) return kConstant;
  if (loop.repeat > 1) return kAny;
  return entries == 3 ? kPeriod3 : entries <= 4 ? kPeriod4 : kEveryElement;
}

// `table` is the loop's own, or has one entry for each item.
void SetScaling(const Loop& loop, const AffineTable& table, Plan& plan) {
  Scaling& scaling = plan.common().scaling;
  const auto entries = static_cast<int64_t>(loop.table.size());
  scaling.pattern = ChoosePattern(loop, plan);
  scaling.repeat = Divider(loop.repeat);
  scaling.entries = Divider(entries);
  const int64_t period = loop.repeat * entries;
  scaling.bias = CeilDiv<int64_t>(kMaxLead, period) * period;
  scaling.item_step = table.size() > loop.table.size() ? 1 : 0;

  const bool wide = loop.cast.via == Cast::Via::kDouble;
  const size_t packed =
      table.size() + (scaling.pattern == Scaling::Pattern::kConstant ? 0 : kTableOverhang);
  const size_t count = packed * (wide ? 4 : 2);
  uint32_t* words = scaling.words;
  if (count <= std::size(scaling.words)) {
    scaling.inline_words = count;
  } else {
    plan.table.resize(count);
    words = plan.table.data();
  }
  wide ? PackTable<double>(table, packed, words) : PackTable<float>(table, packed, words);
}

void PlanElements(const Work& work, Plan& plan) {
  auto& params = plan.params.emplace<ElementParams>();
  params.count = FillGrid(work.axes, params.common.grid);
  plan.launch.threads = kMaxThreads;
  plan.launch.blocks = CeilDiv<uint32_t>(params.count, kMaxThreads * ElementKernel::kPerThread);
}

void PlanRows(const Work& work, Plan& plan) {
  constexpr int kThreads = 64;
  const Cast& cast = work.cast;
  const absl::Span<const Axis> outer = absl::MakeConstSpan(work.axes).subspan(1);
  const int elements = RowVectorElements(cast.from_size, cast.to_size);
  const bool aligned =
      (work.dst_bits | StrideBits(outer, &Dim::dst)) % (elements * cast.to_size) == 0;

  auto& params = plan.params.emplace<RowParams>();
  params.length = work.axes[0].dim.size;
  params.vectors =
      Divider(CeilDiv<int64_t>(params.length + (aligned ? 0 : elements - 1), elements));
  params.count = FillGrid(outer, params.common.grid) * params.vectors.divisor();
  params.flat =
      outer.empty() && aligned && work.src_bits % (int64_t{elements} * cast.from_size) == 0;
  const int per_thread = RowVectorsPerThread(cast.from_size, cast.to_size, params.flat);
  plan.launch.threads = kThreads;
  plan.launch.blocks = params.blocks = CeilDiv(params.count, plan.launch.threads * per_thread);
}

// Plans for any kernel but the scatter kernel. The destination's innermost axis is contiguous.
// Returns the plan's Cost::Total().
double PlanWithoutScatter(const Work& work, const Tuning& tuning, Plan& plan) {
  const Cast& cast = work.cast;
  const Dim& inner = work.axes[0].dim;
  const double traffic = cast.from_size + cast.to_size;

  // Short rows waste much of each sector and vector, unless they are made of whole ones.
  constexpr int64_t kLongRowBytes = 256;
  const bool has_rows = inner.src == cast.from_size;
  const int64_t row_bytes = inner.size * std::min(cast.from_size, cast.to_size);
  // The row kernel does the same work for a vector however few bytes its narrower side has.
  const bool is_lopsided = cast.to_size != cast.from_size && cast.to_size != 2 * cast.from_size;
  const bool suits_rows =
      !is_lopsided &&
      (row_bytes >= kLongRowBytes || (row_bytes >= kLongRowBytes / 2 && row_bytes % kSector == 0));
  if (has_rows && (work.axes.size() == 1 || suits_rows)) {
    PlanRows(work, plan);
    // Finding a vector's row is much work for the few bytes that a narrow source gives it.
    const bool is_busy = work.axes.size() > 1 && cast.from_size < cast.to_size;
    return is_busy ? kWideningRowsCost * traffic : traffic;
  }
  if (const std::optional<double> cost = PlanTiles(work, tuning, plan)) return *cost;
  if (has_rows && row_bytes >= kSector) {
    PlanRows(work, plan);
  } else {
    PlanElements(work, plan);
  }
  return kFallbackCost * traffic;
}

void ChooseKernel(const Work& work, const Tuning& tuning, Plan& plan) {
  const Cast& cast = work.cast;
  if (cast.from_pair || cast.to_pair || work.axes[0].dim.dst != cast.to_size) {
    return PlanElements(work, plan);
  }
  const double cost = PlanWithoutScatter(work, tuning, plan);
  const double good = kGoodEnoughCost * (cast.from_size + cast.to_size);
  if (tuning.scatter_rank) {
    PlanScatter(work, tuning, std::numeric_limits<double>::max(), plan);
  } else if (cost - good > Ratio(tuning.scatter_saving, work.elements)) {
    PlanScatter(work, tuning, kScatterMargin * cost, plan);
  }
}

}  // namespace

Plan MakePlan(Problem problem, absl::Span<const int64_t> item_shifts, const Tuning& tuning) {
  int64_t item_dst = 0;
  int64_t src_shifts = 0;
  AffineTable item_table;
  if (!item_shifts.empty()) {
    item_dst = problem.dims[0].dst;
    for (const int64_t shift : item_shifts) src_shifts |= shift;
    if (problem.axis == 0) item_table = problem.table;
    problem.Slice(0, 0, 1);
  }
  const Loop loop = MakeLoop(std::move(problem), src_shifts | item_dst);

  const Axes axes = AxesOf(loop);
  const Work work = {.cast = loop.cast,
                     .src_bits = reinterpret_cast<intptr_t>(loop.src) | src_shifts,
                     .dst_bits = reinterpret_cast<intptr_t>(loop.dst) | item_dst,
                     .axes = axes,
                     .elements = axes.back().position * axes.back().dim.size,
                     .scales = std::max(loop.table.size(), item_table.size())};
  Plan plan = {};
  plan.launch.items = std::max<size_t>(item_shifts.size(), 1);
  plan.launch.shared_bytes = loop.cast.scaled ? kInlineTableBytes : 0;
  ChooseKernel(work, tuning, plan);
  Common& common = plan.common();
  common.src = loop.src;
  common.dst = loop.dst;
  common.src_end = loop.cast.from_size;
  for (const Dim& dim : loop.dims) {
    (dim.src < 0 ? common.src_begin : common.src_end) += dim.src * (dim.size - 1);
  }
  common.item_dst = item_dst;
  common.cast = loop.cast;
  if (loop.cast.scaled) SetScaling(loop, item_table.empty() ? loop.table : item_table, plan);
  return plan;
}

}  // namespace bufsrv::kernels
