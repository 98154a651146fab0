// The kernels' public interface: converts and copies between any two arrays, on any devices.
#ifndef BUFSRV_KERNELS_COPY_H_
#define BUFSRV_KERNELS_COPY_H_

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "bufsrv/conversion.h"
#include "bufsrv/device.h"
#include "bufsrv/layout.h"

namespace bufsrv::kernels {

// One array of a copy. Nothing here checks its memory: the caller guarantees that `layout`, counted
// from `base`, lies in memory of `device`.
struct Operand {
  std::byte* base;
  const Layout& layout;
  Device device;
};

// Whether the address ranges of the two arrays overlap.
bool Overlap(const Operand& a, const Operand& b);

// Returns the failure that Copy() would give for these layouts and `how`, without touching memory.
absl::Status CheckCopy(const Layout& src, const Layout& dst, const Conversion& how);

// Converts `src`, broadcast if need be, into `dst`, and returns when that is done. It follows no
// stream, so the caller must first wait for earlier GPU work on both arrays.
absl::Status Copy(const Operand& src, const Operand& dst, const Conversion& how);

// As Copy(), but only queues the work on `stream`, a cudaStream_t. Both arrays must be on one GPU.
absl::Status CopyOnStream(const Operand& src, const Operand& dst, const Conversion& how,
                          uintptr_t stream);

// Copies sources[i] to dst[i], with one launch for all those on dst's GPU that have the same dtype
// and strides. No source overlaps `dst`. Returns when the work is done.
absl::Status Stack(absl::Span<const Operand> sources, const Operand& dst, const Conversion& how);

// One of the copies that CopyEach() makes.
struct Pair {
  Operand src;
  Operand dst;
};
// Casts each source to its destination, and returns when all are done. The destinations must be on
// one device, and overlap no other array. Plain copies within a GPU share one launch. The calling
// thread runs `meanwhile` while the GPU works.
absl::Status CopyEach(absl::Span<const Pair> pairs, absl::FunctionRef<absl::Status()> meanwhile);

// Copies each source to its destination, which has the same shape and dtype, between any devices.
// The destinations overlap no other array, and a host array is pinned wholly or not at all. All
// that cross between one GPU and pinned memory, or stay on that GPU, share one wait. The small ones
// share one launch, but fewer do if the program keeps the GPU busy meanwhile.
absl::Status CopyMany(absl::Span<const Pair> pairs, bool is_gpu_busy = false);

// Fills `bytes` bytes with zeros, and returns when that is done.
absl::Status Zero(std::byte* data, int64_t bytes, Device device);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_COPY_H_
