#include "bufsrv/buffer.h"

#include "client/cpp/session.h"

namespace bufsrv {

using internal::Access;
using internal::Hold;
using internal::Session;
using internal::Stub;

namespace {

absl::Status CheckShareable(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  if (!Access::KeeperOf(buffer)->is_frame()) return absl::OkStatus();
  return Invalid("a frame's memory goes back to its channel; copy it with put, or send it on");
}

}  // namespace

absl::StatusOr<Buffer> Buffer::Open(const std::string& reference) {
  return Doing("opening a reference", [&]() -> absl::StatusOr<Buffer> {
    v1::Reference parsed;
    if (!parsed.ParseFromString(reference) || !parsed.has_buffer() || parsed.address().empty()) {
      return Invalid("these bytes are not a reference to a buffer");
    }
    const v1::Buffer& described = parsed.buffer();
    ASSIGN_OR_RETURN(const Address address, Address::Resolve(parsed.address()));
    ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, Session::Shared(address));
    if (session->link().daemon_id() != parsed.daemon_id()) {
      return absl::NotFoundError("the daemon has restarted since it was made");
    }
    // Before the ticket is used up, so that a process without that GPU can pass the reference on.
    RETURN_IF_ERROR(DeviceFromWire(described.device()).status());

    v1::OpenRequest request;
    request.mutable_source()->set_id(described.id());
    *request.mutable_source()->mutable_layout() = described.layout();
    request.set_ticket(parsed.ticket());
    ASSIGN_OR_RETURN(Buffer buffer, session->Acquire(&Stub::AsyncOpen, request));
    Access::SetLabel(buffer, described.name(), described.version(), FromWire(described.metadata()));
    return buffer;
  });
}

absl::StatusOr<uint64_t> Buffer::Publish(const std::string& name, const Metadata& metadata,
                                         Stream stream) {
  return Doing("publish", [&]() -> absl::StatusOr<uint64_t> {
    RETURN_IF_ERROR(CheckShareable(*this));
    RETURN_IF_ERROR(CheckName(name));
    RETURN_IF_ERROR(CheckMetadata(metadata));
    RETURN_IF_ERROR(internal::AwaitWork(device(), stream));
    RETURN_IF_ERROR(internal::PublishFinished(*this, name, metadata));
    return version();
  });
}

absl::StatusOr<std::string> Buffer::Share(Stream stream) const {
  return Doing("making a reference", [&]() -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(CheckShareable(*this));
    RETURN_IF_ERROR(internal::AwaitWork(device(), stream));
    const Hold& hold = Hold::Of(*this);
    v1::ShareRequest request;
    request.set_buffer_id(hold.facts.id());
    ASSIGN_OR_RETURN(const v1::ShareResponse response,
                     hold.session->Ask(&Stub::AsyncShare, request));

    v1::Reference reference;
    reference.set_address(hold.session->address().folder());
    reference.set_daemon_id(hold.session->link().daemon_id());
    reference.set_ticket(response.ticket());
    v1::Buffer& described = *reference.mutable_buffer();
    described.set_id(hold.facts.id());
    described.set_device(hold.facts.device());
    ToWire(layout(), *described.mutable_layout());
    described.set_name(name());
    described.set_version(version());
    ToWire(metadata(), *described.mutable_metadata());
    return reference.SerializeAsString();
  });
}

absl::StatusOr<IpcHandle> Buffer::GetIpcHandle() const {
  return Doing("ipc_handle", [&]() -> absl::StatusOr<IpcHandle> {
    RETURN_IF_ERROR(CheckUsable());
    const v1::Buffer& facts = Hold::Of(*this).facts;
    if (!device().is_gpu()) return Invalid("the buffer is on the cpu; only GPU memory has one");
    if (!facts.has_allocation()) return Invalid("the buffer has no bytes, and so no memory");
    IpcHandle handle = {
        .handle = {},
        .offset = static_cast<int64_t>(facts.allocation_offset()) + layout().offset(),
        .allocation_size = static_cast<int64_t>(facts.allocation().size()),
        .device_uuid = facts.device()};
    facts.allocation().ipc_handle().copy(handle.handle.data(), handle.handle.size());
    return handle;
  });
}

void Buffer::Close(Stream stream) {
  // A view that lives on may be dropped after the stream has been destroyed.
  if (const auto& keeper = Access::KeeperOf(*this); stream && keeper.use_count() == 1) {
    keeper->release_stream = stream;
  }
  Access::DropKeeper(*this);
}

absl::StatusOr<Buffer> Buffer::Index(absl::Span<const Subscript> subscripts) const {
  return Access::WithLayout(*this, layout().Index(subscripts));
}

absl::StatusOr<Buffer> Buffer::Permute(absl::Span<const int64_t> axes) const {
  return Access::WithLayout(*this, layout().Permute(axes));
}

absl::StatusOr<Buffer> Buffer::Reshape(absl::Span<const int64_t> shape) const {
  return Access::WithLayout(*this, layout().Reshape(shape));
}

absl::StatusOr<Buffer> Buffer::View(DType dtype) const {
  return Access::WithLayout(*this, layout().View(dtype));
}

}  // namespace bufsrv
