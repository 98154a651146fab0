// The door to the kernels: converts and copies between any two arrays, on any devices.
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

// The caller vouches that `layout`, from `base`, lies in memory of that device.
struct Operand {
  std::byte* base;
  const Layout& layout;
  Device device;
};

// Refuses what Copy() would, without touching memory.
absl::Status CheckCopy(const Layout& src, const Layout& dst, const Conversion& how);

// Returns when the work is done. It follows no stream: the caller waits for earlier work first.
absl::Status Copy(const Operand& src, const Operand& dst, const Conversion& how);

// Both arrays are on one GPU. Only queues the work on `stream`, a cudaStream_t.
absl::Status CopyOnStream(const Operand& src, const Operand& dst, const Conversion& how,
                          uintptr_t stream);

// Copies sources[i] to dst[i], with one launch for all those on dst's GPU that have the same dtype
// and strides. No source overlaps `dst`. Returns when the work is done.
absl::Status Stack(absl::Span<const Operand> sources, const Operand& dst, const Conversion& how);

// Casts each source to its destination. Those are all on one device, and overlap nothing. Plain
// copies within a GPU share one launch. Returns when the work is done.
struct Pair {
  Operand src;
  Operand dst;
};
// `meanwhile` runs while the GPU works.
absl::Status CopyEach(absl::Span<const Pair> pairs, absl::FunctionRef<absl::Status()> meanwhile);

// Returns when the work is done.
absl::Status Zero(std::byte* data, int64_t bytes, Device device);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_COPY_H_
