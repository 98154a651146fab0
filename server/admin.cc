#include "server/admin.h"

#include <poll.h>

#include <iostream>
#include <vector>

#include "absl/time/clock.h"
#include "bufsrv/v1/bufsrv.grpc.pb.h"
#include "common/rpc.h"
#include "common/session_socket.h"
#include "common/status.h"
#include "common/wire.h"
#include "server/listing.h"
#include "server/runtime_folder.h"

namespace bufsrv::server {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(30);

using Stub = v1::BufferService::Stub;

// The session socket's errors say what is wrong; gRPC's would not.
absl::StatusOr<std::unique_ptr<Stub>> Dial(const Address& address) {
  ASSIGN_OR_RETURN(const Fd session, SessionSocket::Connect(address));
  // A daemon that is starting, or starting again, sends its welcome when it is ready.
  pollfd welcome = {session.get(), POLLIN, 0};
  poll(&welcome, 1, static_cast<int>(absl::ToInt64Milliseconds(kPatience)));
  return v1::BufferService::NewStub(OpenChannel(address));
}

struct PatientContext : grpc::ClientContext {
  PatientContext() { set_deadline(absl::ToChronoTime(absl::Now() + kPatience)); }
};

template <typename Message>
absl::StatusOr<std::vector<Message>> ReadAll(std::unique_ptr<grpc::ClientReader<Message>> reader) {
  std::vector<Message> all;
  for (Message message; reader->Read(&message);) all.push_back(message);
  RETURN_IF_ERROR(FromGrpc(reader->Finish()));
  return all;
}

}  // namespace

absl::Status StopDaemon(const Address& address) {
  ASSIGN_OR_RETURN(const auto stub, Dial(address));
  PatientContext context;
  v1::StopResponse response;
  // The daemon may be gone before it has answered.
  absl::Status status = FromGrpc(stub->Stop(&context, {}, &response));
  if (!status.ok() && !absl::IsUnavailable(status)) return status;
  if (AwaitUnclaimed(address, kPatience)) return absl::OkStatus();
  return absl::DeadlineExceededError("the daemon is still running after " +
                                     absl::FormatDuration(kPatience));
}

absl::Status PrintNames(const Address& address, const std::string& prefix, bool json) {
  if (!IsUtf8(prefix)) return Invalid("the prefix ", Quote(prefix), " is not UTF-8");
  ASSIGN_OR_RETURN(const auto stub, Dial(address));
  v1::ListRequest request;
  request.set_prefix(prefix);
  PatientContext for_buffers;
  PatientContext for_channels;
  ASSIGN_OR_RETURN(const auto pages, ReadAll(stub->List(&for_buffers, request)));
  ASSIGN_OR_RETURN(const auto channels, ReadAll(stub->ListChannels(&for_channels, request)));
  ASSIGN_OR_RETURN(const std::string text, FormatListing(pages, channels, json));
  std::cout << text;
  return std::cout.flush() ? absl::OkStatus() : Unavailable("cannot write to standard output");
}

}  // namespace bufsrv::server
