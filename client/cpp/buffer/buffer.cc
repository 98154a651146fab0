#include "bufsrv/buffer.h"

#include "client/cpp/buffer/follower.h"
#include "client/cpp/buffer/sharing.h"

namespace bufsrv {

using internal::AsFollower;
using internal::Hold;
using internal::WithLayout;

std::shared_ptr<const Buffer::Label> Buffer::label() const {
  internal::Follower* const follower = internal::FollowerOf(*this);
  return follower != nullptr ? follower->label() : label_;
}

absl::StatusOr<bool> Buffer::Refresh(absl::Duration timeout) {
  return AsFollower("refresh", *this, [&](auto& follower) { return follower.Refresh(timeout); });
}

absl::Status Buffer::Sleep() {
  return AsFollower("sleep", *this, [](auto& follower) { return follower.Sleep(); });
}

absl::Status Buffer::Wake(absl::Duration timeout) {
  return AsFollower("wake", *this, [&](auto& follower) { return follower.Wake(timeout); });
}

absl::StatusOr<Buffer> Buffer::Open(const std::string& reference) {
  return Annotate("opening a reference",
                  internal::Only<Buffer>(internal::OpenReference(reference)));
}

absl::StatusOr<uint64_t> Buffer::Publish(const std::string& name, const Metadata& metadata,
                                         Stream stream) {
  return internal::Publish(*this, internal::Part::kView, name, metadata, stream);
}

absl::StatusOr<std::string> Buffer::Share(Stream stream, int64_t opens) const {
  ASSIGN_OR_RETURN(const Buffer settled, internal::Follower::Settle(*this));
  return internal::Share(settled, internal::Part::kView, stream, opens);
}

absl::StatusOr<IpcHandle> Buffer::GetIpcHandle() const {
  return Doing("ipc_handle", [&]() -> absl::StatusOr<IpcHandle> {
    RETURN_IF_ERROR(CheckUsable());
    const Hold& hold = Hold::Of(*this);
    if (hold.is_protected) return Invalid("a read-only buffer has none; copy it with convert");
    if (durable()) return Invalid("a durable buffer has none; copy it with convert");
    if (!device().is_gpu()) return Invalid("the buffer is on the cpu; only GPU memory has one");
    if (hold.region == nullptr) return Invalid("the buffer has no bytes, and so no memory");
    const std::string bytes = hold.region->ipc_handle();
    if (bytes.empty()) {
      return Invalid("the buffer is in VMM memory, which has none; see `serve --gpu-memory`");
    }
    ASSIGN_OR_RETURN(std::string uuid, DeviceToWire(device()));
    IpcHandle handle = {.handle = {},
                        .offset = hold.offset + layout().offset(),
                        .allocation_size = hold.allocation_size,
                        .device_uuid = std::move(uuid)};
    bytes.copy(handle.handle.data(), handle.handle.size());
    return handle;
  });
}

void Buffer::Close(Stream stream) {
  internal::NoteStream(stream);
  // Only for the last view: one that lives on may be dropped after the stream has been destroyed.
  if (stream && owner_.use_count() == 1) owner_->release_stream = stream;
  label_ = label();
  readonly_ = readonly();
  owner_.reset();
}

absl::StatusOr<Buffer> Buffer::Index(absl::Span<const Subscript> subscripts) const {
  return WithLayout(*this, layout().Index(subscripts));
}

absl::StatusOr<Buffer> Buffer::Permute(absl::Span<const int64_t> axes) const {
  return WithLayout(*this, layout().Permute(axes));
}

absl::StatusOr<Buffer> Buffer::Reshape(absl::Span<const int64_t> shape) const {
  return WithLayout(*this, layout().Reshape(shape));
}

absl::StatusOr<Buffer> Buffer::View(DType dtype) const {
  return WithLayout(*this, layout().View(dtype));
}

}  // namespace bufsrv
