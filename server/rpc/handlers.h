// The handlers of BufferService's methods. Each translates its request for the store, and the
// result for its caller. methods.cc says where each one runs.
#ifndef BUFSRV_SERVER_RPC_HANDLERS_H_
#define BUFSRV_SERVER_RPC_HANDLERS_H_

#include "server/rpc/call.h"
#include "server/rpc/messages.h"

namespace bufsrv::server::handlers {

// Unary methods that return when the work is done. They fill in `response`.
absl::Status Claim(Store& store, const v1::ClaimRequest& request, v1::ClaimResponse& response);
absl::Status Delete(Store& store, const v1::DeleteRequest& request, v1::DeleteResponse& response);
absl::Status Evict(Store& store, const v1::EvictRequest& request, v1::EvictResponse& response);
absl::Status Stat(Store& store, const v1::StatRequest& request, v1::ListResponse::Entry& response);
absl::Status Stats(Store& store, const v1::StatsRequest& request, v1::StatsResponse& response);
absl::Status Convert(Store& store, const v1::ConvertRequest& request, v1::Buffer& response);
absl::Status Stack(Store& store, const v1::ConvertRequest& request, v1::Buffer& response);
absl::Status Resize(Store& store, const v1::ResizeRequest& request, v1::Buffer& response);
absl::Status Copy(Store& store, const v1::CopyRequest& request, v1::CopyResponse& response);
absl::Status OpenWriter(Store& store, const v1::OpenWriterRequest& request, v1::Endpoint& response);
absl::Status Survey(Store& store, const v1::Holder& request, v1::SurveyResponse& response);
absl::Status ReplaceSlot(Store& store, const v1::ReplaceSlotRequest& request,
                         v1::ReplaceSlotResponse& response);

// Streaming methods. They read any further requests from `call`, and write their responses to it.
absl::Status MakeBundle(Store& store, v1::MakeBundleRequest request, Call& call);
absl::Status GetContents(Store& store, const v1::Source& request, Call& call);
absl::Status List(Store& store, const v1::ListRequest& request, Call& call);
absl::Status ListChannels(Store& store, const v1::ListRequest& request, Call& call);
absl::Status Read(Store& store, const v1::ReadRequest& request, Call& call);
absl::Status Write(Store& store, v1::WriteRequest request, Call& call);

// Methods that may park their call. Each finishes it, now or later, unless it returns a failure.
// None waits, except Allocate() for the driver.
absl::Status Allocate(Store& store, const v1::AllocateRequest& request, const CallPtr& call);
absl::Status Get(Store& store, const v1::GetRequest& request, const CallPtr& call);
absl::Status Hold(Store& store, const v1::GetRequest& request, const CallPtr& call);
absl::Status Open(Store& store, const v1::OpenRequest& request, const CallPtr& call);
absl::Status Share(Store& store, const v1::ShareRequest& request, const CallPtr& call);

// These give false, and change nothing, if the work needs the driver or the keeper.
absl::StatusOr<bool> AllocateFromPool(Store& store, const v1::AllocateRequest& request,
                                      v1::Buffer& response);
absl::StatusOr<bool> Publish(Store& store, const v1::PublishRequest& request, bool unless_durable,
                             v1::PublishResponse& response);

// Releases what the holder's request has made, if the call is cancelled. Call it after the
// request's work, since the caller's own release may have come too early.
void ReleaseOnCancel(Store& store, const v1::Holder& holder, const Call& call);

}  // namespace bufsrv::server::handlers

#endif  // BUFSRV_SERVER_RPC_HANDLERS_H_
