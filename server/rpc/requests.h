// The requests that come by either transport. Each reads its message, calls the Store's verb, and
// describes the result in `reply`. Get has no place here, since over gRPC it waits: see GetCalls.
#ifndef BUFSRV_SERVER_RPC_REQUESTS_H_
#define BUFSRV_SERVER_RPC_REQUESTS_H_

#include "bufsrv/v1/bufsrv.pb.h"
#include "server/store/store.h"

namespace bufsrv::server {

// `id` is the request's, whatever its Holder says. The message gives the timeout.
absl::Status HandleAllocate(Store& store, const RequestId& id, const v1::AllocateRequest& request,
                            Patience patience, v1::Buffer& reply);
// Returns the array, whose table a short cut sends along.
absl::StatusOr<View> HandleOpen(Store& store, const RequestId& id, const v1::OpenRequest& request,
                                const Patience& patience, v1::Buffer& reply);
absl::Status HandlePublish(Store& store, const v1::PublishRequest& request,
                           const Patience& patience, v1::PublishResponse& reply);

// These return when the kernels are done.
absl::Status HandleConvert(Store& store, const v1::ConvertRequest& request, v1::Buffer& reply);
absl::Status HandleStack(Store& store, const v1::ConvertRequest& request, v1::Buffer& reply);
absl::Status HandleResize(Store& store, const v1::ResizeRequest& request, v1::Buffer& reply);
absl::Status HandleCopy(Store& store, const v1::CopyRequest& request);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_REQUESTS_H_
