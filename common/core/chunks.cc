#include "common/core/chunks.h"

#include <algorithm>

#include "common/util/status.h"

namespace bufsrv {

// NOLINTNEXTLINE(misc-no-recursion): at most kMaxRank deep.
absl::Status ForEachChunk(const Layout& layout, int64_t max_bytes,
                          absl::FunctionRef<absl::Status(const Layout&)> visit) {
  if (layout.nbytes() <= max_bytes) return visit(layout);
  const int64_t rows = layout.shape()[0];
  const int64_t step = max_bytes / (layout.nbytes() / rows);
  for (int64_t row = 0; row < rows; row += std::max<int64_t>(step, 1)) {
    const Subscript part = step > 0 ? Subscript(Range{row, row + step}) : Subscript(row);
    ASSIGN_OR_RETURN(const Layout smaller, layout.Index({part}));
    RETURN_IF_ERROR(ForEachChunk(smaller, max_bytes, visit));
  }
  return absl::OkStatus();
}

}  // namespace bufsrv
