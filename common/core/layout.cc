#include "bufsrv/layout.h"

#include <algorithm>
#include <cstdlib>

#include "absl/numeric/int128.h"
#include "absl/strings/str_join.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv {
namespace {

// Far above any memory, and far enough below 2^63 that sums of a few such values are safe.
constexpr int64_t kMaxBytes = int64_t{1} << 56;

absl::Status CheckShape(DType dtype, absl::Span<const int64_t> shape) {
  if (static_cast<int>(dtype) >= kDTypeCount) return Invalid("the dtype is not a DType");
  if (shape.size() > kMaxRank) {
    return Invalid("the shape has ", shape.size(), " dimensions and the limit is ", kMaxRank);
  }
  absl::int128 bytes = ItemSize(dtype);
  for (const int64_t size : shape) {
    if (size < 0) return Invalid("the shape ", FormatDims(shape), " has a negative size");
    bytes *= std::max<int64_t>(size, 1);
    if (bytes > kMaxBytes) {
      return Invalid("the shape ", FormatDims(shape), " of ", DTypeName(dtype),
                     " is too large: it overflows the limit of 2^56 bytes");
    }
  }
  return absl::OkStatus();
}

struct Slice {
  int64_t first;
  int64_t count;
  int64_t step;
};

// Python's rules for a slice of `size` items.
Slice Resolve(const Range& range, int64_t size) {
  const int64_t step = std::clamp(range.step, -kMaxBytes, kMaxBytes);
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](std::optional<int64_t> index, int64_t otherwise) {
    return index ? std::clamp(*index < 0 ? *index + size : *index, low, high) : otherwise;
  };
  const int64_t first = bound(range.start, step > 0 ? low : high);
  const int64_t stop = bound(range.stop, step > 0 ? high : low);
  const int64_t distance = step > 0 ? stop - first : first - stop;
  if (distance <= 0) return {0, 0, 1};
  const int64_t count = (distance - 1) / std::abs(step) + 1;
  return {first, count, count > 1 ? step : 1};
}

absl::StatusOr<Dims> FillInSize(absl::Span<const int64_t> wanted, const Layout& layout) {
  Dims shape(wanted.begin(), wanted.end());
  auto* const unknown = std::find(shape.begin(), shape.end(), -1);
  if (unknown != shape.end()) *unknown = 1;
  ASSIGN_OR_RETURN(const Layout known, Layout::Contiguous(layout.dtype(), shape));
  if (unknown == shape.end()) {
    if (known.elements() == layout.elements()) return shape;
  } else if (known.elements() != 0 && layout.elements() % known.elements() == 0) {
    *unknown = layout.elements() / known.elements();
    return shape;
  }
  return Invalid("cannot reshape ", FormatDims(layout.shape()), " to ", FormatDims(wanted));
}

}  // namespace

absl::StatusOr<Layout> Layout::Contiguous(DType dtype, absl::Span<const int64_t> shape) {
  RETURN_IF_ERROR(CheckShape(dtype, shape));
  Layout layout;
  layout.dtype_ = dtype;
  layout.shape_.assign(shape.begin(), shape.end());
  layout.strides_.resize(shape.size());
  int64_t stride = ItemSize(dtype);
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    layout.strides_[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return layout;
}

absl::StatusOr<Layout> Layout::Strided(DType dtype, absl::Span<const int64_t> shape,
                                       absl::Span<const int64_t> strides, int64_t offset) {
  ASSIGN_OR_RETURN(Layout layout, Contiguous(dtype, shape));
  if (strides.size() != shape.size()) {
    return Invalid("the shape ", FormatDims(shape), " has ", strides.size(), " strides");
  }
  // An empty array keeps the strides of C order, and offset 0.
  if (layout.elements() == 0) return layout;

  absl::int128 low = offset;
  absl::int128 high = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? low : high) += absl::int128(strides[axis]) * (shape[axis] - 1);
    // An axis of size 1 never uses its stride. Keep that stride only if every framework accepts it.
    const bool plain =
        strides[axis] >= 0 && strides[axis] <= kMaxBytes && strides[axis] % ItemSize(dtype) == 0;
    if (shape[axis] > 1 || plain) layout.strides_[axis] = strides[axis];
  }
  if (low < -kMaxBytes || high > kMaxBytes) {
    return Invalid("the offset ", offset, " and strides ", FormatDims(strides),
                   " are out of range for the shape ", FormatDims(shape));
  }
  layout.offset_ = offset;
  return layout;
}

int64_t Layout::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape_) count *= size;
  return count;
}

bool Layout::IsContiguous() const {
  if (elements() == 0) return true;
  int64_t stride = ItemSize(dtype_);
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape_[axis] != 1 && strides_[axis] != stride) return false;
    stride *= shape_[axis];
  }
  return true;
}

Layout::Extent Layout::extent() const {
  if (elements() == 0) return {0, 0};
  Extent extent = {offset_, offset_ + ItemSize(dtype_)};
  for (int axis = 0; axis < rank(); ++axis) {
    (strides_[axis] < 0 ? extent.begin : extent.end) += strides_[axis] * (shape_[axis] - 1);
  }
  return extent;
}

absl::StatusOr<Layout> Layout::Index(absl::Span<const Subscript> subscripts) const {
  int named = 0;
  int ellipses = 0;
  for (const Subscript& part : subscripts) {
    named += std::holds_alternative<int64_t>(part) || std::holds_alternative<Range>(part);
    ellipses += std::holds_alternative<Ellipsis>(part);
  }
  if (ellipses > 1) return Invalid("a subscript may have only one '...'");
  if (named > rank()) return Invalid(named, " indices are too many for ", FormatDims(shape_));

  Dims shape;
  Dims strides;
  int64_t offset = offset_;
  int axis = 0;
  const auto take = [&](Slice slice) {
    offset += slice.first * strides_[axis];
    shape.push_back(slice.count);
    strides.push_back(strides_[axis++] * slice.step);
  };
  for (const Subscript& part : subscripts) {
    if (const auto* index = std::get_if<int64_t>(&part)) {
      if (*index < -shape_[axis] || *index >= shape_[axis]) {
        return Invalid("index ", *index, " is out of range for axis ", axis, " of ",
                       FormatDims(shape_));
      }
      offset += (*index < 0 ? *index + shape_[axis] : *index) * strides_[axis];
      ++axis;
    } else if (const auto* range = std::get_if<Range>(&part)) {
      if (range->step == 0) return Invalid("a slice's step cannot be 0");
      take(Resolve(*range, shape_[axis]));
    } else if (std::holds_alternative<NewAxis>(part)) {
      shape.push_back(1);
      strides.push_back(-1);  // Strided() puts C order's stride in its place.
    } else {
      for (int i = named; i < rank(); ++i) take({0, shape_[axis], 1});
    }
  }
  while (axis < rank()) take({0, shape_[axis], 1});
  return Strided(dtype_, shape, strides, offset);
}

absl::StatusOr<Layout> Layout::Permute(absl::Span<const int64_t> axes) const {
  Dims shape;
  Dims strides;
  uint32_t seen = 0;
  for (int64_t axis : axes) {
    if (axis < 0) axis += rank();
    if (axis < 0 || axis >= rank() || (seen >> axis & 1) != 0) break;
    seen |= 1U << axis;
    shape.push_back(shape_[axis]);
    strides.push_back(strides_[axis]);
  }
  if (axes.size() != shape_.size() || shape.size() != shape_.size()) {
    return Invalid("the axes ", FormatDims(axes), " must name each axis of ", FormatDims(shape_),
                   " once");
  }
  return Strided(dtype_, shape, strides, offset_);
}

absl::StatusOr<Layout> Layout::Reshape(absl::Span<const int64_t> sizes) const {
  ASSIGN_OR_RETURN(const Dims shape, FillInSize(sizes, *this));
  if (elements() == 0) return Contiguous(dtype_, shape);

  // From the last axis on, new axes are cut out of a run of evenly spaced elements. The run grows
  // by old axes that continue its spacing.
  Dims strides(shape.size());
  int old_axis = rank();
  int64_t run = 1;
  int64_t spacing = ItemSize(dtype_);
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    while (run % shape[axis] != 0) {
      if (shape_[--old_axis] == 1) continue;
      if (run == 1) spacing = strides_[old_axis];
      if (strides_[old_axis] != spacing * run) {
        return Invalid("reshaping ", FormatDims(shape_), " with strides ", FormatDims(strides_),
                       " to ", FormatDims(shape), " needs a copy; make one with convert or put");
      }
      run *= shape_[old_axis];
    }
    strides[axis] = spacing;
    spacing *= shape[axis];
    run /= shape[axis];
  }
  return Strided(dtype_, shape, strides, offset_);
}

absl::StatusOr<Layout> Layout::View(DType dtype) const {
  if (ItemSize(dtype) == ItemSize(dtype_)) return Strided(dtype, shape_, strides_, offset_);
  if (rank() == 0 || (shape_.back() > 1 && strides_.back() != ItemSize(dtype_)) ||
      shape_.back() * ItemSize(dtype_) % ItemSize(dtype) != 0) {
    return Invalid("cannot view ", DTypeName(dtype_), FormatDims(shape_), " as ", DTypeName(dtype),
                   ": the last axis must be contiguous, and a multiple of ", ItemSize(dtype),
                   " bytes long");
  }
  Dims shape = shape_;
  Dims strides = strides_;
  shape.back() = shape_.back() * ItemSize(dtype_) / ItemSize(dtype);
  strides.back() = ItemSize(dtype);
  return Strided(dtype, shape, strides, offset_);
}

const char* DTypeName(DType dtype) { return internal::InfoOf(dtype).name; }

absl::StatusOr<DType> ParseDType(const std::string& name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const char* const known = internal::kDTypes[i].name;
    if (name[0] == known[0] && name == known) return static_cast<DType>(i);
  }
  const auto append_name = [](std::string* out, const auto& info) { out->append(info.name); };
  return Invalid("the dtype ", Quote(name), " is not supported; use one of ",
                 absl::StrJoin(internal::kDTypes, ", ", append_name));
}

std::string FormatDims(absl::Span<const int64_t> dims) {
  constexpr size_t kShown = 2 * size_t{kMaxRank};
  const char* end = dims.size() == 1 ? ",)" : dims.size() > kShown ? ", ...)" : ")";
  return absl::StrCat("(", absl::StrJoin(dims.subspan(0, kShown), ", "), end);
}

}  // namespace bufsrv
