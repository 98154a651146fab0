// The CPU's inner loop: converts one evenly spaced run of elements.
#ifndef BUFSRV_KERNELS_CPU_BATCH_H_
#define BUFSRV_KERNELS_CPU_BATCH_H_

#include "kernels/plan/loop.h"

namespace bufsrv::kernels {

inline constexpr int kMaxBatch = 512;

struct Batch {
  const std::byte* src;
  std::byte* dst;
  Dim dim;  // at most kMaxBatch long
  int64_t position;
  int64_t position_step;
};

using BatchFunction = void (*)(const Loop&, const Batch&);

// Returns the BatchFunction that is compiled for the cast's element sizes and for this processor.
BatchFunction ChooseBatchFunction(const Cast& cast);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_BATCH_H_
