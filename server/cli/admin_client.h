#ifndef BUFSRV_SERVER_CLI_ADMIN_CLIENT_H_
#define BUFSRV_SERVER_CLI_ADMIN_CLIENT_H_

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "bufsrv/v1/bufsrv.grpc.pb.h"
#include "common/util/status.h"
#include "common/wire/session_socket.h"
#include "server/rpc/grpc_client.h"

namespace bufsrv::server {

// The gRPC client that the commands use. It opens no session, so it works with a daemon of any
// version, and maps nothing. Each call blocks, and gives DeadlineExceeded after `timeout`.
class AdminClient {
 public:
  using Stub = v1::BufferService::Stub;
  static constexpr absl::Duration kTimeout = absl::Seconds(30);

  static absl::StatusOr<AdminClient> Open(const Address& address,
                                          absl::Duration timeout = kTimeout) {
    // Checks the daemon's user, which gRPC cannot do, and explains a failure to connect.
    RETURN_IF_ERROR(SessionSocket::Connect(address).status());
    ASSIGN_OR_RETURN(const auto channel, OpenChannel(address));
    return AdminClient(address, v1::BufferService::NewStub(channel), timeout);
  }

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

  // Holds a buffer while `use` runs, and returns its result. The hold counts as a client.
  absl::Status WhileHolding(const v1::GetRequest& request,
                            absl::FunctionRef<absl::Status(const v1::Buffer&)> use) const {
    const auto context = Context();
    const auto reader = stub_->Hold(context.get(), request);
    v1::Buffer held;
    if (!reader->Read(&held)) {
      RETURN_IF_ERROR(Outcome(reader->Finish()));
      return Unavailable("the daemon sent no buffer");
    }
    absl::Status status = use(held);
    context->TryCancel();
    (void)reader->Finish();
    return status;
  }

 private:
  AdminClient(Address address, std::unique_ptr<Stub> stub, absl::Duration timeout)
      : address_(std::move(address)), stub_(std::move(stub)), timeout_(timeout) {}

  std::unique_ptr<grpc::ClientContext> Context() const {
    auto context = std::make_unique<grpc::ClientContext>();
    context->set_deadline(DeadlineIn(timeout_));
    return context;
  }

  absl::Status Outcome(const grpc::Status& status) const {
    // A daemon that refuses a gRPC connection can only close it. The session socket gives a reason.
    if (status.error_code() == grpc::UNAVAILABLE) {
      const absl::StatusOr<Greeting> greeting = ReadGreeting(address_, absl::Seconds(1));
      if (greeting.ok() && absl::StrContains(greeting->refusal, "descriptors")) {
        return absl::ResourceExhaustedError(greeting->refusal);
      }
    }
    if (status.error_code() != grpc::DEADLINE_EXCEEDED) return FromGrpc(status);
    return absl::DeadlineExceededError(absl::StrCat(
        "the daemon gave no answer within ", absl::FormatDuration(timeout_), "; it may be paused"));
  }

  Address address_;
  std::unique_ptr<Stub> stub_;
  absl::Duration timeout_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_ADMIN_CLIENT_H_
