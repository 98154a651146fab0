// Lets a host buffer's maker reuse it without asking anyone, as a data loader's workers do. Each
// use of the buffer, in any process, is one counted view; the buffer's first bytes say how many of
// those have ended.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_COUNTED_VIEW_H_
#define BUFSRV_CLIENT_CPP_BUFFER_COUNTED_VIEW_H_

#include <atomic>
#include <cstdint>

#include "bufsrv/buffer.h"

namespace bufsrv::internal {

// The start of such a buffer. Its maker fills it with zeros.
struct ViewCounts {
  std::atomic<int64_t> ended;
  // Not 0 if a forked child may still have a view, so that the buffer must not be reused.
  std::atomic<int64_t> is_spoiled;
};
inline constexpr int64_t kViewCountsBytes = 256;

// Returns a view of the buffer's bytes after the first kViewCountsBytes, and counts its end.
//
// With `for_program`, anything may be done with the view. So it ends after the GPU work that is
// queued by then, if the memory is pinned; and a fork meanwhile spoils the buffer.
absl::StatusOr<Array> MakeCountedView(const Buffer& buffer, bool for_program);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_COUNTED_VIEW_H_
