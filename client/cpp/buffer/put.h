// Makes buffers and bundles: empty, or copied from the caller's arrays.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_PUT_H_
#define BUFSRV_CLIENT_CPP_BUFFER_PUT_H_

#include "bufsrv/client.h"
#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {

// Client::Empty() and Zeros(). A `table` that is a failure is returned as it is.
absl::StatusOr<Buffer> Allocate(Session& session, absl::Span<const int64_t> shape, DType dtype,
                                const AllocateOptions& options, bool zero,
                                const Interruption& interruption);
absl::StatusOr<Bundle> Allocate(Session& session, absl::StatusOr<BundleTable> table,
                                const AllocateOptions& options, bool zero,
                                const Interruption& interruption);

// Client::Put().
absl::StatusOr<Buffer> Put(Session& session, const Array& array, const PutOptions& options,
                           const Interruption& interruption);
absl::StatusOr<Bundle> Put(Session& session, const KeyedArrays& arrays, const PutOptions& options,
                           const Interruption& interruption);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_PUT_H_
