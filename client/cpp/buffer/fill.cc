#include "client/cpp/buffer/fill.h"

#include <vector>

#include "common/core/bundle_table.h"
#include "common/util/status.h"

namespace bufsrv::internal {
namespace {

using kernels::Pair;

// Copying this much on the host takes less time than starting a transfer.
constexpr int64_t kSmallBytes = 32 << 10;
constexpr int64_t kMostGatheredBytes = 1 << 20;

// How many of the leading pairs can share one transfer.
size_t CountGatherable(absl::Span<const Pair> pairs) {
  const int64_t begin = pairs.front().dst.layout.offset();
  int64_t next = begin;
  size_t count = 0;
  for (const auto& [src, dst] : pairs) {
    const int64_t gap = dst.layout.offset() - next;
    if (src.device.is_gpu() || dst.layout.nbytes() > kSmallBytes || gap < 0 ||
        gap >= kBufferAlignment || next - begin > kMostGatheredBytes) {
      break;
    }
    next += gap + dst.layout.nbytes();
    ++count;
  }
  return count;
}

absl::Status UploadTogether(absl::Span<const Pair> pairs) {
  const kernels::Operand& first = pairs.front().dst;
  const int64_t begin = first.layout.offset();
  const int64_t bytes = pairs.back().dst.layout.extent().end - begin;
  std::vector<std::byte> gathered(bytes);
  for (const auto& [src, dst] : pairs) {
    ASSIGN_OR_RETURN(const Layout layout,
                     Layout::Strided(dst.layout.dtype(), dst.layout.shape(), dst.layout.strides(),
                                     dst.layout.offset() - begin));
    RETURN_IF_ERROR(kernels::Copy(src, {gathered.data(), layout, Device::Cpu()}, {}));
  }
  ASSIGN_OR_RETURN(const Layout flat, Layout::Contiguous(DType::kUint8, {bytes}));
  return kernels::Copy({gathered.data(), flat, Device::Cpu()},
                       {first.base + begin, flat, first.device}, {});
}

}  // namespace

absl::Status FillEntries(absl::Span<const Pair> pairs,
                         absl::FunctionRef<absl::Status()> meanwhile) {
  if (pairs.empty() || !pairs.front().dst.device.is_gpu()) {
    return kernels::CopyEach(pairs, meanwhile);
  }
  std::vector<Pair> others;
  while (!pairs.empty()) {
    if (const size_t count = CountGatherable(pairs); count > 1) {
      RETURN_IF_ERROR(UploadTogether(pairs.first(count)));
      pairs.remove_prefix(count);
    } else {
      others.push_back(pairs.front());
      pairs.remove_prefix(1);
    }
  }
  return kernels::CopyEach(others, meanwhile);
}

}  // namespace bufsrv::internal
