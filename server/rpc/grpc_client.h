#ifndef BUFSRV_SERVER_RPC_GRPC_CLIENT_H_
#define BUFSRV_SERVER_RPC_GRPC_CLIENT_H_

#include <memory>
#include <vector>

#include "bufsrv/v1/bufsrv.grpc.pb.h"
#include "common/util/status.h"
#include "common/wire/address.h"
#include "common/wire/messages.h"

namespace bufsrv::server {

// Returns a deadline for gRPC, on the monotonic clock.
gpr_timespec DeadlineIn(absl::Duration timeout);

using Stub = v1::BufferService::Stub;

// The client that the commands use. It opens no session, so it works with a daemon of any version,
// and maps nothing. It never connects again, so it cannot come to talk to another daemon. Each call
// blocks, and gives DeadlineExceeded after `timeout`, or Unavailable if the transport fails.
class AdminClient {
 public:
  static constexpr absl::Duration kTimeout = absl::Seconds(30);

  static absl::StatusOr<AdminClient> Open(const Address& address,
                                          absl::Duration timeout = kTimeout);

  template <typename Request, typename Response>
  absl::StatusOr<Response> Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                            Response*),
                               const Request& request) const {
    Response response;
    RETURN_IF_ERROR(Outcome((*stub_.*method)(Context().get(), request, &response)));
    return response;
  }

  template <typename Request, typename Response>
  using Streaming = std::unique_ptr<grpc::ClientReader<Response>> (Stub::*)(grpc::ClientContext*,
                                                                            const Request&);

  // Passes each reply to `visit`, which returns a status. Its first failure cancels the call.
  template <typename Request, typename Response, typename Visit>
  absl::Status ForEach(Streaming<Request, Response> method, const Request& request,
                       Visit visit) const {
    const auto context = Context();
    const auto reader = (*stub_.*method)(context.get(), request);
    absl::Status status;
    for (Response message; status.ok() && reader->Read(&message);) status = visit(message);
    if (!status.ok()) context->TryCancel();
    status.Update(Outcome(reader->Finish()));
    return status;
  }

  template <typename Request, typename Response>
  absl::StatusOr<std::vector<Response>> ReadAll(Streaming<Request, Response> method,
                                                const Request& request) const {
    std::vector<Response> all;
    RETURN_IF_ERROR(ForEach(method, request, [&](const Response& message) {
      all.push_back(message);
      return absl::OkStatus();
    }));
    return all;
  }

 private:
  AdminClient(Address address, std::unique_ptr<Stub> stub, absl::Duration timeout)
      : address_(std::move(address)), stub_(std::move(stub)), timeout_(timeout) {}

  std::unique_ptr<grpc::ClientContext> Context() const;
  absl::Status Outcome(const grpc::Status& status) const;

  Address address_;
  std::unique_ptr<Stub> stub_;
  absl::Duration timeout_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_GRPC_CLIENT_H_
