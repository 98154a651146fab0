#include "kernels/gpu/scatter/roles.h"

namespace bufsrv::kernels {
namespace {

// The axes that are contiguous in the source, each continuing the one before it.
AxisList DenseInSource(const Work& work) {
  AxisList dense;
  while (true) {
    const auto* const found = std::find_if(work.axes.begin(), work.axes.end(), [&](const Axis& a) {
      return a.dim.src == dense.Elements() * work.cast.from_size && !dense.Has(&a);
    });
    if (found == work.axes.end()) return dense;
    dense.push_back(found);
  }
}

// `run` has the first axes of the destination, and `line` the first of `dense`.
Roles Assign(const Work& work, const AxisList& dense, const AxisList& run, const AxisList& line) {
  Roles roles;
  roles.line = line;
  if (line.size() < dense.size()) roles.next = dense[line.size()];
  roles.has_pieces = run.Has(roles.next);
  const auto is_in_line = [&](const Axis* axis) { return line.Has(axis) || axis == roles.next; };
  for (const Axis* axis : run) {
    if (!is_in_line(axis)) roles.others.push_back(axis);
  }
  for (const Axis* axis : line) {
    if (!run.Has(axis)) roles.runs.push_back(axis);
  }

  // Once it has this many bytes, the chain leaves the other axes to the lines.
  constexpr int64_t kLongChain = 16 << 10;
  roles.along.push_back(&work.axes[run.size()]);
  for (size_t i = run.size() + 1; i < work.axes.size() && !roles.AlongIsInLine(); ++i) {
    const Axis* const axis = &work.axes[i];
    const int64_t bytes = roles.along.Elements() * roles.along_dst();
    if (axis->dim.dst != bytes || bytes >= kLongChain || is_in_line(axis)) break;
    roles.along.push_back(axis);
  }
  const auto is_in_run = [&](const Axis* axis) { return run.Has(axis) || roles.along.Has(axis); };
  for (size_t i = line.size(); i < dense.size() && !is_in_run(dense[i]); ++i) {
    roles.across.push_back(dense[i]);
  }

  roles.src_bits = work.src_bits;
  roles.dst_bits = work.dst_bits;
  for (const Axis& axis : work.axes) {
    const bool counts_lines = !is_in_line(&axis) && !roles.across.Has(&axis);
    if (counts_lines) roles.src_bits |= axis.dim.src;
    if (!is_in_run(&axis)) roles.dst_bits |= axis.dim.dst;
    if (counts_lines && !is_in_run(&axis)) roles.grid.push_back(axis);
  }
  return roles;
}

}  // namespace

std::vector<Roles> AllRoles(const Work& work, int64_t longest_run) {
  const AxisList dense = DenseInSource(work);
  std::vector<Roles> all;
  AxisList run;
  for (const Axis& along : work.axes) {
    if (along.dim.dst != run.Elements() * work.cast.to_size || run.Elements() > longest_run) break;
    AxisList line;
    while (!line.Has(&along) && line.Elements() * work.cast.from_size <= kLongestLine) {
      Roles roles = Assign(work, dense, run, line);
      // Axes of the run that the lines do not share are better placed in the chain.
      if (run.empty() || roles.others.size() < run.size() || roles.AlongIsInLine()) {
        all.push_back(std::move(roles));
      }
      if (line.size() == dense.size()) break;
      line.push_back(dense[line.size()]);
    }
    run.push_back(&along);
  }
  return all;
}

}  // namespace bufsrv::kernels
