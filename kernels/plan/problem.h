// A conversion that has been checked, in a form that can be cut into pieces.
#ifndef BUFSRV_KERNELS_PLAN_PROBLEM_H_
#define BUFSRV_KERNELS_PLAN_PROBLEM_H_

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "bufsrv/conversion.h"
#include "bufsrv/layout.h"
#include "kernels/cast.h"

namespace bufsrv::kernels {

// One dimension, with its strides in bytes.
struct Dim {
  int64_t size;
  int64_t src;
  int64_t dst;
};
using DimList = absl::InlinedVector<Dim, 6>;
using AffineTable = absl::InlinedVector<Affine<double>, 4>;

// Picks one of a dimension's two strides.
using Side = int64_t Dim::*;

struct Problem {
  // Checks a conversion, and returns it with `src` and `dst` null for the caller to set. Every
  // refusal of a conversion comes from here.
  static absl::StatusOr<Problem> Make(const Layout& src, const Layout& dst, const Conversion& how);

  int64_t elements() const;
  // The larger and the smaller of the two item sizes.
  int64_t widest() const { return Max(ItemSize(from), ItemSize(to)); }
  int64_t narrowest() const { return Min(ItemSize(from), ItemSize(to)); }
  bool Narrows() const { return ItemSize(to) < ItemSize(from); }
  // Narrows the problem to the indices [first, first + count) of dimension `dim`.
  void Slice(int dim, int64_t first, int64_t count);
  // Puts the dimension with the longest stride on that side first.
  void SortBy(Side side);
  // Puts first the dimension whose cutting leaves both sides the longest contiguous ranges.
  void SortForCutting();
  // Whether that side has no gaps, and is in the order of `dims`.
  bool IsDense(Side side) const;
  // Whether every element on that side lies on a multiple of its size (half that, if complex).
  bool IsAligned(Side side) const;
  // Whether the conversion is a plain copy of bits, with no cast and no scaling.
  bool IsPlain() const { return from == to && table.empty(); }

  // The conversion in two steps, through a dense buffer in the order of `dims`. One step casts and
  // the other only copies, so the buffer's dtype is `to` if `convert_first`, and otherwise `from`.
  struct Steps;
  Steps Through(std::byte* memory, bool convert_first) const;

  const std::byte* src = nullptr;  // both point at the element whose indices are all 0
  std::byte* dst = nullptr;
  DType from = {};
  DType to = {};
  DimList dims = {};
  AffineTable table = {};  // empty, one entry, or one per index of dims[axis]
  int axis = -1;           // -1 unless the table goes by index
  Rounding rounding = {};
};

struct Problem::Steps {
  Problem first;
  Problem second;
};

// A non-empty problem cut into boxes of at most `max_elements`, in the order of its `dims`.
class Pieces {
 public:
  Pieces(Problem whole, int64_t max_elements);

  int64_t size() const { return size_; }
  Problem operator[](int64_t index) const;

 private:
  Problem whole_;
  int cut_ = -1;      // dimensions after this one stay whole; those before it go index by index
  int64_t step_ = 1;  // how many of its indices a piece takes
  int64_t size_ = 1;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_PLAN_PROBLEM_H_
