#include "kernels/plan/problem.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "common/core/cast_rules.h"
#include "common/util/status.h"

namespace bufsrv::kernels {
namespace {

// Fails if two elements of `dims` share an address. It lists every address, which is slow, but only
// interleaved strides need the check, and slicing makes none.
absl::Status CheckAddressesDiffer(const DimList& dims, const Layout& dst) {
  constexpr size_t kMaxListed = size_t{1} << 20;
  const auto refuse = [&](const char* verdict) {
    return Invalid("the destination's elements ", verdict, " each other: its shape is ",
                   FormatDims(dst.shape()), " and its strides are ", FormatDims(dst.strides()));
  };
  std::vector<int64_t> addresses = {0};
  for (const Dim& dim : dims) {
    const size_t known = addresses.size();
    if (dim.size > 1 && dim.dst == 0) return refuse("overlap");
    if (known * dim.size > kMaxListed) return refuse("may overlap");
    for (size_t i = known; i < known * dim.size; ++i) {
      addresses.push_back(addresses[i - known] + dim.dst);
    }
  }
  std::sort(addresses.begin(), addresses.end());
  const auto collide = [&](int64_t a, int64_t b) { return b - a < ItemSize(dst.dtype()); };
  if (std::adjacent_find(addresses.begin(), addresses.end(), collide) != addresses.end()) {
    return refuse("overlap");
  }
  return absl::OkStatus();
}

absl::Status CheckNoSelfOverlap(DimList dims, const Layout& dst) {
  std::sort(dims.begin(), dims.end(),
            [](const Dim& a, const Dim& b) { return std::abs(a.dst) < std::abs(b.dst); });
  int64_t span = ItemSize(dst.dtype());
  size_t tangled = 0;
  for (size_t i = 0; i < dims.size(); ++i) {
    if (dims[i].size > 1 && std::abs(dims[i].dst) < span) tangled = i + 1;
    span += std::abs(dims[i].dst) * (dims[i].size - 1);
  }
  if (tangled == 0) return absl::OkStatus();
  dims.resize(tangled);
  return CheckAddressesDiffer(dims, dst);
}

absl::Status Broadcast(const Layout& src, const Layout& dst, DimList& dims) {
  for (int axis = 0; axis < dst.rank(); ++axis) {
    dims.push_back({dst.shape()[axis], 0, dst.strides()[axis]});
  }
  for (int axis = 0; axis < src.rank(); ++axis) {
    if (src.shape()[axis] == 1) continue;
    const int match = axis + dst.rank() - src.rank();
    if (match < 0 || dst.shape()[match] != src.shape()[axis]) {
      return Invalid("the source's shape ", FormatDims(src.shape()),
                     " does not broadcast to the destination's ", FormatDims(dst.shape()));
    }
    dims[match].src = src.strides()[axis];
  }
  return absl::OkStatus();
}

absl::Status FillTable(const Conversion& how, const Layout& dst, Problem& problem) {
  if (how.axis && (*how.axis < -dst.rank() || *how.axis >= dst.rank())) {
    return Invalid("axis ", *how.axis, " is out of range for the result's shape ",
                   FormatDims(dst.shape()));
  }
  const size_t entries = std::max(how.scale.size(), how.offset.size());
  if (entries == 0) return absl::OkStatus();
  if (IsOpaque(problem.from)) {
    return Invalid(DTypeName(problem.from),
                   " is only copied bit for bit, so it takes no scale or offset");
  }
  if (IsComplex(problem.from) || IsComplex(problem.to)) {
    return Invalid("complex data takes no scale or offset; scale a float view of it");
  }
  for (const auto& [what, count] :
       {std::pair("scale", how.scale.size()), std::pair("offset", how.offset.size())}) {
    if (count <= 1) continue;
    if (!how.axis) {
      return Invalid("the ", what, " has the shape (", count, ",), so `axis` must say which axis",
                     " of the result's shape ", FormatDims(dst.shape()), " it runs along");
    }
    problem.axis = *how.axis < 0 ? *how.axis + dst.rank() : *how.axis;
    if (static_cast<int64_t>(count) != dst.shape()[problem.axis]) {
      return Invalid("the ", what, " has the shape (", count, ",), which does not fit axis ",
                     *how.axis, " of the result's shape ", FormatDims(dst.shape()));
    }
  }
  const auto at = [](const std::vector<double>& values, size_t index, double otherwise) {
    return values.empty() ? otherwise : values[std::min(index, values.size() - 1)];
  };
  for (size_t i = 0; i < entries; ++i) {
    // Adding -0.0 changes nothing; adding 0.0 would change -0.0.
    problem.table.push_back({at(how.scale, i, 1), at(how.offset, i, -0.0)});
  }
  return absl::OkStatus();
}

// An insertion sort, since there are few dimensions, and `axis` must follow its dimension.
template <typename Key>
void SortDescending(Problem& problem, Key key) {
  DimList& dims = problem.dims;
  for (int next = 1; next < static_cast<int>(dims.size()); ++next) {
    for (int i = next; i > 0 && key(dims[i - 1]) < key(dims[i]); --i) {
      std::swap(dims[i - 1], dims[i]);
      if (problem.axis == i || problem.axis == i - 1) problem.axis = 2 * i - 1 - problem.axis;
    }
  }
}

}  // namespace

absl::StatusOr<Problem> Problem::Make(const Layout& src, const Layout& dst, const Conversion& how) {
  Problem problem = {.from = src.dtype(), .to = dst.dtype(), .rounding = how.rounding};
  RETURN_IF_ERROR(CheckCast(problem.from, problem.to));
  if (IsComplex(problem.from) && !IsComplex(problem.to) && problem.to != DType::kBool) {
    return Invalid("casting ", DTypeName(problem.from), " to ", DTypeName(problem.to),
                   " would drop the imaginary parts; take a float view and slice it");
  }
  RETURN_IF_ERROR(Broadcast(src, dst, problem.dims));
  RETURN_IF_ERROR(FillTable(how, dst, problem));
  if (!dst.IsContiguous()) RETURN_IF_ERROR(CheckNoSelfOverlap(problem.dims, dst));
  return problem;
}

int64_t Problem::elements() const {
  int64_t count = 1;
  for (const Dim& dim : dims) count *= dim.size;
  return count;
}

void Problem::Slice(int dim, int64_t first, int64_t count) {
  src += first * dims[dim].src;
  dst += first * dims[dim].dst;
  dims[dim].size = count;
  if (dim == axis) table = AffineTable(table.begin() + first, table.begin() + first + count);
}

void Problem::SortBy(Side side) {
  SortDescending(*this, [&](const Dim& dim) { return std::abs(dim.*side); });
}

void Problem::SortForCutting() {
  SortDescending(*this, [](const Dim& dim) {
    return (dim.size - 1) * std::min(std::abs(dim.dst), std::abs(dim.src != 0 ? dim.src : dim.dst));
  });
}

bool Problem::IsDense(Side side) const {
  int64_t stride = ItemSize(side == &Dim::src ? from : to);
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    if (dim->size > 1 && (*dim).*side != stride) return false;
    stride *= dim->size;
  }
  return true;
}

bool Problem::IsAligned(Side side) const {
  const DType dtype = side == &Dim::src ? from : to;
  auto bits = reinterpret_cast<uintptr_t>(side == &Dim::src ? src : dst);
  for (const Dim& dim : dims) bits |= dim.size > 1 ? dim.*side : 0;
  return bits % (ItemSize(dtype) / (IsComplex(dtype) ? 2 : 1)) == 0;
}

Problem::Steps Problem::Through(std::byte* memory, bool convert_first) const {
  Steps steps = {*this, *this};
  Problem& plain = convert_first ? steps.second : steps.first;
  plain.table.clear();
  plain.axis = -1;
  steps.first.to = steps.second.from = convert_first ? to : from;
  steps.second.src = steps.first.dst = memory;
  int64_t stride = ItemSize(steps.first.to);
  for (int dim = static_cast<int>(dims.size()) - 1; dim >= 0; --dim) {
    steps.first.dims[dim].dst = steps.second.dims[dim].src = stride;
    stride *= dims[dim].size;
  }
  return steps;
}

Pieces::Pieces(Problem whole, int64_t max_elements) : whole_(std::move(whole)) {
  int64_t inside = 1;
  for (cut_ = static_cast<int>(whole_.dims.size()) - 1; cut_ >= 0; --cut_) {
    if (inside * whole_.dims[cut_].size > max_elements) break;
    inside *= whole_.dims[cut_].size;
  }
  if (cut_ < 0) return;
  step_ = max_elements / inside;
  size_ = CeilDiv(whole_.dims[cut_].size, step_);
  for (int dim = 0; dim < cut_; ++dim) size_ *= whole_.dims[dim].size;
}

Problem Pieces::operator[](int64_t index) const {
  Problem piece = whole_;
  for (int dim = cut_; dim >= 0; --dim) {
    const int64_t size = whole_.dims[dim].size;
    const int64_t step = dim == cut_ ? step_ : 1;
    const int64_t steps = CeilDiv(size, step);
    const int64_t first = index % steps * step;
    piece.Slice(dim, first, std::min(step, size - first));
    index /= steps;
  }
  return piece;
}

}  // namespace bufsrv::kernels
