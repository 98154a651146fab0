#include "client/cpp/buffer/sharing.h"

namespace bufsrv::internal {
namespace {

absl::Status CheckShareable(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  if (!OwnerOf(buffer)->is_frame()) return absl::OkStatus();
  return Invalid("a frame's memory goes back to its channel; copy it with put, or send it on");
}

// Waits for the work that `stream` names, and for any copy of the daemon's that was interrupted.
absl::Status AwaitWrites(const Buffer& buffer, Stream stream) {
  RETURN_IF_ERROR(AwaitWork(buffer.device(), stream));
  const auto ended = [&] { return OwnerOf(buffer)->daemon_writes == 0; };
  return WaitUntil(ended, kGpuBackoff, Interruption()).status();
}

// The session for a request about the buffer: its own; in a forked child, one of the child's; or
// after a restart, for a durable buffer, one with the daemon's new run.
absl::StatusOr<std::shared_ptr<Session>> SessionFor(const Buffer& buffer) {
  const Hold& hold = Hold::Of(buffer);
  if (hold.birth.is_inherited()) return SessionBeside(buffer);
  if (!buffer.durable() || hold.session->connection().IsAliveNow()) return hold.session;
  return Session::Shared(hold.session->address());
}

// Explains NotFound for a buffer that we have.
template <typename Response>
absl::StatusOr<Response> AboutHeld(const Buffer& buffer, absl::StatusOr<Response> response) {
  if (!absl::IsNotFound(response.status())) return response;
  if (Hold::Of(buffer).birth.is_inherited()) {
    return absl::NotFoundError("the daemon no longer has this inherited buffer; copy it with put");
  }
  return Unavailable("the daemon has restarted, and a durable buffer outlives that only by a name");
}

}  // namespace

absl::StatusOr<uint64_t> Publish(Buffer& buffer, Part part, const std::string& name,
                                 const Metadata& metadata, Stream stream) {
  return Doing("publish", [&]() -> absl::StatusOr<uint64_t> {
    RETURN_IF_ERROR(CheckShareable(buffer));
    RETURN_IF_ERROR(CheckName(name));
    RETURN_IF_ERROR(CheckMetadata(metadata));
    RETURN_IF_ERROR(AwaitWrites(buffer, stream));
    return PublishFinished(buffer, part, name, metadata, {});
  });
}

absl::StatusOr<uint64_t> PublishFinished(Buffer& buffer, Part part, const std::string& name,
                                         const Metadata& metadata, const Interruption& interruption,
                                         const std::string& fingerprint) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, SessionFor(buffer));
  v1::PublishRequest request;
  RETURN_IF_ERROR(DescribeSource(buffer, *session, *request.mutable_source()));
  if (part == Part::kBundle) request.mutable_source()->clear_layout();
  request.set_name(name);
  ToWire(metadata, *request.mutable_metadata());
  request.set_origin(fingerprint);
  RETURN_IF_ERROR(Seal(buffer));
  ASSIGN_OR_RETURN(
      const v1::PublishResponse response,
      AboutHeld(buffer, session->Ask<v1::PublishResponse>("Publish", request, interruption)));
  if (FollowerOf(buffer) == nullptr) SetLabel(buffer, name, response.version(), metadata);
  return response.version();
}

absl::StatusOr<std::string> Share(const Buffer& buffer, Part part, Stream stream, int64_t opens) {
  return Doing("making a reference", [&]() -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(CheckShareable(buffer));
    if (opens < 0) return Invalid("it cannot be opened ", opens, " times");
    RETURN_IF_ERROR(AwaitWrites(buffer, stream));
    const Hold& hold = Hold::Of(buffer);
    ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, SessionFor(buffer));
    v1::Reference reference;
    if (opens > 0) {
      v1::ShareRequest request;
      request.set_buffer_id(hold.buffer_id);
      request.set_opens(opens);
      request.set_session_id(session->connection().session_id());
      ASSIGN_OR_RETURN(const v1::ShareResponse response,
                       AboutHeld(buffer, session->Ask<v1::ShareResponse>("Share", request)));
      reference.set_ticket(response.ticket());
    }
    reference.set_address(session->address().folder());
    reference.set_daemon_id(session->connection().daemon_id());
    v1::Buffer& described = *reference.mutable_buffer();
    described.set_id(hold.buffer_id);
    ASSIGN_OR_RETURN(*described.mutable_device(), DeviceToWire(hold.device));
    if (part == Part::kView) ToWire(buffer.layout(), *described.mutable_layout());
    described.set_name(buffer.name());
    described.set_version(buffer.version());
    ToWire(buffer.metadata(), *described.mutable_metadata());
    described.set_durable(buffer.durable());
    return reference.SerializeAsString();
  });
}

absl::StatusOr<Stored> OpenReference(const std::string& reference) {
  v1::Reference parsed;
  if (!parsed.ParseFromString(reference) || !parsed.has_buffer() || parsed.address().empty()) {
    return Invalid("these bytes are not a reference to a buffer");
  }
  const v1::Buffer& described = parsed.buffer();
  ASSIGN_OR_RETURN(const Address address, Address::Resolve(parsed.address()));
  ASSIGN_OR_RETURN(const std::shared_ptr<Session> session,
                   Session::Shared(address, parsed.daemon_id()));
  if (session->connection().daemon_id() != parsed.daemon_id() && !described.durable()) {
    return absl::NotFoundError("the daemon has restarted since it was made");
  }
  // Before the ticket is used up, so that a process without that GPU can pass the reference on.
  RETURN_IF_ERROR(DeviceFromWire(described.device()).status());

  v1::OpenRequest request;
  request.mutable_source()->set_id(described.id());
  if (described.has_layout()) *request.mutable_source()->mutable_layout() = described.layout();
  request.set_ticket(parsed.ticket());
  ASSIGN_OR_RETURN(Buffer buffer,
                   RequestBuffer(*session, "Open", request, *request.mutable_holder(), {}));
  SetLabel(buffer, described.name(), described.version(), FromWire(described.metadata()));
  return Complete(std::move(buffer), {});
}

absl::StatusOr<Stored> Get(Session& session, const std::string& name, const GetOptions& options,
                           const Interruption& interruption) {
  ASSIGN_OR_RETURN(v1::GetRequest request, MakeGetRequest(name, options));
  ASSIGN_OR_RETURN(Buffer buffer, RequestGet(session, std::move(request), interruption));
  return Complete(std::move(buffer), interruption);
}

absl::StatusOr<Stored> Complete(Buffer buffer, const Interruption& interruption) {
  const Hold& hold = Hold::Of(buffer);
  if (!hold.is_bundle) return Stored(std::move(buffer));
  if (hold.table != nullptr) return Stored(MakeBundle(std::move(buffer), hold.table));
  const auto reply = hold.session->Call("GetContents", ById(hold.buffer_id), interruption);
  ASSIGN_OR_RETURN(const auto pages, ParseAll<v1::Contents>(reply));
  ASSIGN_OR_RETURN(auto table, TableFromWire(pages));
  return Stored(MakeBundle(std::move(buffer), std::move(table)));
}

}  // namespace bufsrv::internal
