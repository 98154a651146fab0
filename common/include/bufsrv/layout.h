// Where an array's elements lie in memory, and the views that can be taken of it.
#ifndef BUFSRV_LAYOUT_H_
#define BUFSRV_LAYOUT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "bufsrv/dtype.h"
#include "bufsrv/export.h"

namespace bufsrv {

inline constexpr int kMaxRank = 16;

using Dims = absl::InlinedVector<int64_t, 4>;

// The items of a subscript, with NumPy's meaning: an integer picks one index, Range is
// `start:stop:step`, NewAxis is `None`, and Ellipsis is `...`.
struct Range {
  std::optional<int64_t> start = {};
  std::optional<int64_t> stop = {};
  int64_t step = 1;
};
struct NewAxis {};
struct Ellipsis {};
using Subscript = std::variant<int64_t, Range, NewAxis, Ellipsis>;

// An array's dtype, shape, strides and offset, as an immutable value that owns no array memory.
//
// Element (i, j, ...) lies `offset + i * strides[0] + j * strides[1] + ...` bytes from a base that
// the layout does not know. The factories prove that no such sum overflows, so code that is handed
// a Layout does plain arithmetic on it. Every failure is InvalidArgument.
class BUFSRV_EXPORT Layout {
 public:
  // Returns the layout in C order, at offset 0. Fails for a negative size, more than kMaxRank axes,
  // or more than 2^56 bytes.
  static absl::StatusOr<Layout> Contiguous(DType dtype, absl::Span<const int64_t> shape);
  // Returns a layout with one stride for each axis. Strides are in bytes, and may be zero or
  // negative. Fails as Contiguous() does, or if an element would lie over 2^56 bytes from the base.
  static absl::StatusOr<Layout> Strided(DType dtype, absl::Span<const int64_t> shape,
                                        absl::Span<const int64_t> strides, int64_t offset = 0);

  DType dtype() const { return dtype_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int64_t offset() const { return offset_; }
  int64_t elements() const;
  // The size of the elements alone, without any gaps between them.
  int64_t nbytes() const { return elements() * ItemSize(dtype_); }
  // Whether the elements are in C order with no gaps, at any offset. True for an empty array.
  bool IsContiguous() const;

  // The elements lie in the bytes [begin, end) from the base. Both are 0 for an empty array.
  struct Extent {
    int64_t begin;
    int64_t end;
  };
  Extent extent() const;

  // Returns the view that NumPy's `a[subscripts]` gives. Fails for an integer out of range, a step
  // of 0, too many subscripts, or a second Ellipsis.
  absl::StatusOr<Layout> Index(absl::Span<const Subscript> subscripts) const;
  // Returns the view whose axis i is this layout's `axes[i]`. `axes` must name each axis once; a
  // negative one counts from the end.
  absl::StatusOr<Layout> Permute(absl::Span<const int64_t> axes) const;
  // Returns the same elements, taken in C order, in another shape. One size may be -1, and is then
  // worked out. Fails if the number of elements differs, or if the new shape would need a copy.
  absl::StatusOr<Layout> Reshape(absl::Span<const int64_t> sizes) const;
  // Returns the same bytes as another type. If the item size differs, the last axis changes size;
  // it must be contiguous, and its bytes a multiple of the new item size.
  absl::StatusOr<Layout> View(DType dtype) const;

  bool operator==(const Layout&) const = default;

 private:
  Layout() = default;

  DType dtype_ = DType::kUint8;
  Dims shape_;
  Dims strides_;
  int64_t offset_ = 0;
};

// Returns the type whose DTypeName() is `name`, or InvalidArgument.
BUFSRV_EXPORT absl::StatusOr<DType> ParseDType(const std::string& name);

// As Python prints a tuple: "(2, 3)", "(5,)".
BUFSRV_EXPORT std::string FormatDims(absl::Span<const int64_t> dims);

}  // namespace bufsrv

#endif  // BUFSRV_LAYOUT_H_
