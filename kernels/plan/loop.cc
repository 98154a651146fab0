#include "kernels/plan/loop.h"

#include <algorithm>
#include <bit>

namespace bufsrv::kernels {
namespace {

DType PartOf(DType dtype) {
  if (!IsComplex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

bool IsWhole(DType dtype) { return IsInteger(dtype) || dtype == DType::kBool; }

bool NeedsDouble(DType dtype) { return ItemSize(dtype) >= 4 && dtype != DType::kFloat32; }

Cast::Via ChooseVia(const Problem& problem) {
  const DType from = problem.from;
  const DType to = problem.to;
  if (problem.IsPlain()) return Cast::Via::kBits;
  if (problem.table.empty() && IsWhole(from) && IsWhole(to)) {
    const bool same_bits = IsInteger(from) && IsInteger(to) && ItemSize(from) == ItemSize(to);
    return same_bits ? Cast::Via::kBits : Cast::Via::kInteger;
  }
  return NeedsDouble(PartOf(from)) || NeedsDouble(PartOf(to)) ? Cast::Via::kDouble
                                                              : Cast::Via::kFloat;
}

Cast ChooseCast(const Problem& problem) {
  const DType from = PartOf(problem.from);
  const DType to = PartOf(problem.to);
  return {
      .from = from,
      .to = to,
      .from_size = static_cast<uint8_t>(ItemSize(from)),
      .to_size = static_cast<uint8_t>(ItemSize(to)),
      .via = ChooseVia(problem),
      .scaled = !problem.table.empty(),
      .nearest = problem.rounding == Rounding::kNearestEven && IsInteger(to),
      .from_pair = IsComplex(problem.from) && !IsComplex(problem.to),
      .to_pair = IsComplex(problem.to) && !IsComplex(problem.from),
  };
}

// Appends an inner dimension, or merges it into the last one if both sides' strides allow.
void Append(DimList& dims, const Dim& dim) {
  if (dim.size == 1) return;
  if (!dims.empty() && dims.back().src == dim.src * dim.size &&
      dims.back().dst == dim.dst * dim.size) {
    dims.back() = {dims.back().size * dim.size, dim.src, dim.dst};
  } else {
    dims.push_back(dim);
  }
}

// Gives a plain copy the widest element that its addresses allow: an RGBA pixel is one element, and
// an unaligned float is four.
void ChooseUnit(Loop& loop, int item_size, int64_t shifts) {
  Append(loop.dims, {item_size, 1, 1});
  int64_t run = 1;
  if (!loop.dims.empty() && loop.dims.back().src == 1 && loop.dims.back().dst == 1) {
    run = loop.dims.back().size;
    loop.dims.pop_back();
  }
  uint64_t bits = reinterpret_cast<uintptr_t>(loop.src) | reinterpret_cast<uintptr_t>(loop.dst);
  bits |= 8 | run | shifts;
  for (const Dim& dim : loop.dims) bits |= dim.src | dim.dst;
  const int unit = 1 << std::countr_zero(bits);
  Append(loop.dims, {run / unit, unit, unit});
  loop.cast.from = loop.cast.to = DType::kUint64;
  loop.cast.from_size = loop.cast.to_size = static_cast<uint8_t>(unit);
}

}  // namespace

Loop MakeLoop(Problem problem, int64_t shifts) {
  problem.SortBy(&Dim::dst);
  Loop loop = {problem.src, problem.dst, ChooseCast(problem), {}, std::move(problem.table), 1};
  for (int index = 0; index < static_cast<int>(problem.dims.size()); ++index) {
    Dim dim = problem.dims[index];
    if (dim.dst < 0) {
      loop.src += dim.src * (dim.size - 1);
      loop.dst += dim.dst * (dim.size - 1);
      dim = {dim.size, -dim.src, -dim.dst};
      if (index == problem.axis) std::reverse(loop.table.begin(), loop.table.end());
    }
    if (problem.axis >= 0 && index > problem.axis) loop.repeat *= dim.size;
    Append(loop.dims, dim);
  }
  if (loop.cast.via == Cast::Via::kBits) {
    ChooseUnit(loop, ItemSize(problem.from), shifts);
  } else if (IsComplex(problem.from) && IsComplex(problem.to)) {
    Append(loop.dims, {2, loop.cast.from_size, loop.cast.to_size});
  }
  if (loop.dims.empty()) loop.dims.push_back({1, loop.cast.from_size, loop.cast.to_size});
  return loop;
}

Axes AxesOf(const Loop& loop) {
  Axes axes;
  int64_t position = 1;
  for (auto dim = loop.dims.rbegin(); dim != loop.dims.rend(); ++dim) {
    axes.push_back({*dim, position});
    position *= dim->size;
  }
  return axes;
}

Axes::iterator NearestInSource(Axes& axes) {
  return std::min_element(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) {
    return std::abs(a.dim.src) < std::abs(b.dim.src);
  });
}

Axis Take(Axes& axes, Axes::iterator axis) {
  if (axis == axes.end()) return kNoAxis;
  const Axis taken = *axis;
  axes.erase(axis);
  return taken;
}

}  // namespace bufsrv::kernels
