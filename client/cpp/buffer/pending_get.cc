#include "client/cpp/buffer/pending_get.h"

#include "client/cpp/buffer/sharing.h"

namespace bufsrv::internal {

absl::StatusOr<v1::GetRequest> MakeGetRequest(const std::string& name, const GetOptions& options) {
  RETURN_IF_ERROR(CheckName(name));
  ASSIGN_OR_RETURN(const double timeout, TimeoutToWire(options.timeout));
  v1::GetRequest request;
  request.set_name(name);
  request.set_newer_than(options.newer_than);
  request.set_timeout_seconds(timeout);
  return request;
}

absl::StatusOr<std::unique_ptr<PendingGet>> PendingGet::Start(Session& session,
                                                              v1::GetRequest request,
                                                              std::function<void()> notify) {
  const uint64_t id = session.NewRequest(*request.mutable_holder());
  ASSIGN_OR_RETURN(auto call, session.StartCall(rpc::kGet.name, request, std::move(notify)));
  return std::make_unique<PendingGet>(session, id, std::move(call));
}

PendingGet::~PendingGet() {
  if (call_ == nullptr || session_->connection().is_inherited()) return;
  call_.reset();
  session_->connection().Release(request_);
}

absl::StatusOr<Stored> PendingGet::Finish(const Interruption& interruption) {
  RETURN_IF_ERROR(interruption.Check());
  absl::StatusOr<Reply> reply = call_->Finish(interruption.ForSlowWork());
  call_.reset();  // A cancellation must come before the release.
  ASSIGN_OR_RETURN(Buffer buffer, MapReply(*session_, request_, std::move(reply), interruption));
  return Complete(std::move(buffer), interruption);
}

}  // namespace bufsrv::internal
