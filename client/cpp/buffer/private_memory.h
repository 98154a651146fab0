#ifndef BUFSRV_CLIENT_CPP_BUFFER_PRIVATE_MEMORY_H_
#define BUFSRV_CLIENT_CPP_BUFFER_PRIVATE_MEMORY_H_

#include "bufsrv/array.h"

namespace bufsrv::internal {

// Returns a new array in C order, with undefined values, in memory that no other process can map.
// On a GPU it is freed after the work that is queued when its last view goes, and that stalls no
// kernel.
absl::StatusOr<Array> AllocatePrivate(absl::Span<const int64_t> shape, DType dtype, Device device);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_PRIVATE_MEMORY_H_
