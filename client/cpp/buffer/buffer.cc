#include "bufsrv/buffer.h"

#include "client/cpp/buffer/sharing.h"

namespace bufsrv {

using internal::Access;
using internal::Hold;

absl::StatusOr<Buffer> Buffer::Open(const std::string& reference) {
  return Annotate("opening a reference",
                  internal::Only<Buffer>(internal::OpenReference(reference)));
}

absl::StatusOr<uint64_t> Buffer::Publish(const std::string& name, const Metadata& metadata,
                                         Stream stream) {
  return internal::Publish(*this, internal::Part::kView, name, metadata, stream);
}

absl::StatusOr<std::string> Buffer::Share(Stream stream) const {
  return internal::Share(*this, internal::Part::kView, stream);
}

absl::StatusOr<IpcHandle> Buffer::GetIpcHandle() const {
  return Doing("ipc_handle", [&]() -> absl::StatusOr<IpcHandle> {
    RETURN_IF_ERROR(CheckUsable());
    const v1::Buffer& facts = Hold::Of(*this).facts;
    if (durable()) return Invalid("a durable buffer has none; copy it with convert");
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
  if (const auto& owner = Access::OwnerOf(*this); stream && owner.use_count() == 1) {
    owner->release_stream = stream;
  }
  Access::DropOwner(*this);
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
