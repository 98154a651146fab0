// Copies any number of runs of bytes in one launch. Each block finds its run in a table.
#ifndef BUFSRV_KERNELS_GPU_BATCH_KERNEL_H_
#define BUFSRV_KERNELS_GPU_BATCH_KERNEL_H_

#include <vector>

#include "kernels/gpu/parts.h"

namespace bufsrv::kernels {

struct BatchRun {
  const std::byte* src;
  std::byte* dst;
  int64_t bytes;
  int64_t first_block;
};

// So many runs travel as the kernel's parameters, which saves the upload of a table.
inline constexpr size_t kInlineRuns = 64;

struct BatchParams {
  const BatchRun* runs;  // null if they are in `inline_runs`
  uint32_t count;
  BatchRun inline_runs[kInlineRuns] = {};
};

class BatchKernel {
 public:
  using Params = BatchParams;
  static constexpr uint32_t kThreads = 128;
  // Small blocks keep concurrent accesses close together, which raises DRAM bandwidth.
  static constexpr uint32_t kBlockBytes = 4 << 10;
  // A longer run that is not aligned is worth a launch of the row kernel.
  static constexpr int64_t kMaxUnalignedBytes = 64 << 10;

  // Whether a run moves in vectors. Any other moves a byte at a time.
  static BUFSRV_INLINE bool IsAligned(const std::byte* src, const std::byte* dst) {
    return (LowBits(src) | LowBits(dst)) % sizeof(Unit) == 0;
  }

  // Sets each run's first block. No run may be empty.
  static Launch Plan(std::vector<BatchRun>& runs) {
    int64_t blocks = 0;
    for (BatchRun& run : runs) {
      run.first_block = blocks;
      blocks += CeilDiv<int64_t>(run.bytes, kBlockBytes);
    }
    return {static_cast<uint32_t>(blocks), 1, kThreads, 0};
  }

  static BUFSRV_INLINE bool NeedsBarrier(const Params& /*params*/) { return false; }
  BUFSRV_INLINE void Prepare(const Params& /*params*/, const Thread& /*thread*/) {}

  BUFSRV_INLINE void Finish(const Params& params, const Thread& thread) {
    const BatchRun* run = params.runs != nullptr ? params.runs : params.inline_runs;
    for (uint32_t count = params.count; count > 1; count -= count / 2) {
      if (run[count / 2].first_block <= thread.block) run += count / 2;
    }
    const int64_t start = (thread.block - run->first_block) * kBlockBytes;
    const std::byte* const src = run->src + start;
    std::byte* const dst = run->dst + start;
    const auto bytes = static_cast<uint32_t>(Min<int64_t>(run->bytes - start, kBlockBytes));
    const uint32_t in_units = IsAligned(src, dst) ? bytes - bytes % sizeof(Unit) : 0;

    constexpr uint32_t kInFlight = 2;
    constexpr uint32_t kStep = kThreads * sizeof(Unit);
    for (uint32_t at = thread.index * sizeof(Unit); at < in_units; at += kInFlight * kStep) {
      Unit units[kInFlight] = {};
      BUFSRV_UNROLL
      for (uint32_t i = 0; i < kInFlight; ++i) {
        if (at + i * kStep < in_units) units[i] = LoadGlobal<Unit>(src + at + i * kStep);
      }
      BUFSRV_UNROLL
      for (uint32_t i = 0; i < kInFlight; ++i) {
        if (at + i * kStep < in_units) StoreGlobal(dst + at + i * kStep, units[i]);
      }
    }
    for (uint32_t at = in_units + thread.index; at < bytes; at += kThreads) dst[at] = src[at];
  }

 private:
  using Unit = Vector<16>;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_BATCH_KERNEL_H_
