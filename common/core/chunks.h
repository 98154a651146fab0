#ifndef BUFSRV_COMMON_CORE_CHUNKS_H_
#define BUFSRV_COMMON_CORE_CHUNKS_H_

#include "absl/functional/function_ref.h"
#include "bufsrv/layout.h"

namespace bufsrv {

// Cuts an array into views of at most `max_bytes`, which follow each other in C order. There is at
// least one. Stops at the first failure.
absl::Status ForEachChunk(const Layout& layout, int64_t max_bytes,
                          absl::FunctionRef<absl::Status(const Layout&)> visit);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_CORE_CHUNKS_H_
