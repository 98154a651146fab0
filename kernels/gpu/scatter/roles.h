// The ways to share a loop's axes among the lines, runs and chains of the scatter kernel's tiles.
#ifndef BUFSRV_KERNELS_GPU_SCATTER_ROLES_H_
#define BUFSRV_KERNELS_GPU_SCATTER_ROLES_H_

#include <algorithm>
#include <vector>

#include "kernels/gpu/scatter/params.h"
#include "kernels/gpu/work.h"

namespace bufsrv::kernels {

inline constexpr int64_t kLongestLine = 2048;  // in bytes

// Some of a Work's axes, the innermost first.
class AxisList : public absl::InlinedVector<const Axis*, Digits::kMost> {
 public:
  bool Has(const Axis* axis) const { return std::find(begin(), end(), axis) != end(); }

  int64_t Elements() const {
    int64_t elements = 1;
    for (const Axis* axis : *this) elements *= axis->dim.size;
    return elements;
  }

  Digits Strides(Side side) const {
    Digits digits = {};
    for (const Axis* axis : *this) digits.Append(axis->dim.size, axis->dim.*side);
    return digits;
  }
};

struct Roles {
  bool AlongIsInLine() const { return next == along[0]; }
  // Whether the lines and the runs have no axis in common.
  bool IsTransposition() const {
    return runs.size() == line.size() && others.empty() && !has_pieces && !AlongIsInLine();
  }
  // The most steps of `next` that a line could have.
  int64_t Reach() const {
    return next == nullptr || !across.empty() ? across.Elements() : next->dim.size;
  }
  int64_t along_dst() const { return along[0]->dim.dst; }

  AxisList line;    // whole in every line
  AxisList runs;    // those of them that are not in a run, and so count runs
  AxisList others;  // whole in every run, and not in a line
  AxisList along;   // never empty
  AxisList across;
  Axes grid;
  // The axis that continues `line` in the source, if any: the first of a chain, or one of a run's.
  const Axis* next = nullptr;
  bool has_pieces = false;  // `next` is an axis of the runs
  int64_t src_bits = 0;     // tells how the lines are aligned, unless they have part of `next`
  int64_t dst_bits = 0;     // the same for the runs and `along`
};

// Returns every Roles in which the whole axes of a run have at most `longest_run` elements. The
// results point into `work`, which must have at most Digits::kMost axes.
std::vector<Roles> AllRoles(const Work& work, int64_t longest_run);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_SCATTER_ROLES_H_
