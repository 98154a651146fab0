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

// Host arrays need not be aligned.
template <typename T>
T LoadUnaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

inline constexpr int64_t kCacheLine = 64;

// Copies bytes with stores that bypass the caches, where the processor has them, so that the
// destination is not read first. Call FinishStreaming() before another thread may read it.
void StreamBytes(std::byte* dst, const std::byte* src, int64_t bytes);
void FinishStreaming();

// Prefetches the bytes one page further on, since the hardware prefetcher stops at the end of each
// page. That page need not be mapped.
inline void PrefetchAfter(const std::byte* src, int64_t bytes) {
  constexpr uintptr_t kDistance = 4096;
  for (int64_t i = 0; i < bytes; i += kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array.
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(src + i) + kDistance), 0,
                       2);
  }
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_BATCH_H_
