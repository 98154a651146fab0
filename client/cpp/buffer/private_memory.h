#ifndef BUFSRV_CLIENT_CPP_BUFFER_PRIVATE_MEMORY_H_
#define BUFSRV_CLIENT_CPP_BUFFER_PRIVATE_MEMORY_H_

#include <string>

#include "bufsrv/array.h"
#include "kernels/copy.h"

namespace bufsrv::internal {

// Returns a new array in C order, with undefined values, in memory that no other process can map.
// On a GPU it is freed after the work that is queued when its last view goes, and that stalls no
// kernel.
absl::StatusOr<Array> AllocatePrivate(absl::Span<const int64_t> shape, DType dtype, Device device);

// Returns the array's bytes in C order. It waits for no GPU work.
absl::StatusOr<std::string> ReadBytes(const kernels::Operand& array);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_PRIVATE_MEMORY_H_
