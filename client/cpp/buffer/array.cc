#include "bufsrv/array.h"

#include "client/cpp/buffer/hold.h"
#include "client/cpp/buffer/internals.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/runtime/fence.h"
#include "common/memory/cuda_streams.h"

namespace bufsrv {
namespace {

using internal::AsOperand;
using internal::OwnerOf;
using internal::WithLayout;

struct Borrowed final : internal::Owner {
  explicit Borrowed(std::shared_ptr<void> owner) : owner(std::move(owner)) {}

  std::shared_ptr<void> owner;
};

absl::Status CheckedCopy(const Array& src, const Array& dst, const Conversion& how, Stream stream) {
  RETURN_IF_ERROR(src.CheckUsable());
  RETURN_IF_ERROR(dst.CheckUsable());
  if (dst.readonly()) return Invalid("the destination is read-only");
  if (stream && dst.device().is_gpu() && src.device() == dst.device() &&
      gpu::MayQueueOn(*stream, dst.device())) {
    internal::NoteStream(stream);
    OwnerOf(src)->exposed = true;
    OwnerOf(dst)->exposed = true;
    return kernels::CopyOnStream(AsOperand(src), AsOperand(dst), how, *stream);
  }
  RETURN_IF_ERROR(internal::AwaitWork(src.device().is_gpu() ? src.device() : dst.device(), stream));
  internal::PinForCopy(src, dst);
  return kernels::Copy(AsOperand(src), AsOperand(dst), how);
}

}  // namespace

absl::StatusOr<Array> Array::Wrap(void* base, Layout layout, Device device,
                                  std::shared_ptr<void> owner) {
  auto* const bytes = static_cast<std::byte*>(base);
  if (const auto [begin, end] = layout.extent(); begin < end) {
    if (base == nullptr) return Invalid("the array has elements, but its pointer is null");
    if (device.is_gpu()) {
      ASSIGN_OR_RETURN(const int index, gpu::IndexOf(bytes + begin));
      if (!gpu::IndexOf(bytes + end - 1).ok()) {
        return Invalid("the array's shape and strides reach past the end of device memory");
      }
      device = Device::Cuda(index);
    }
  }
  return Array(bytes, std::move(layout), device, std::make_shared<Borrowed>(std::move(owner)));
}

absl::StatusOr<Array> Array::Wrap(const void* base, Layout layout, Device device,
                                  std::shared_ptr<void> owner) {
  absl::StatusOr<Array> array =
      Wrap(const_cast<void*>(base), std::move(layout), device, std::move(owner));
  if (array.ok()) array->readonly_ = true;
  return array;
}

void* Array::data() const {
  if (owner_ == nullptr || layout_.elements() == 0) return nullptr;
  owner_->exposed.store(true, std::memory_order_relaxed);
  // The program may run any GPU's kernels on it. A follower's memory needs nothing for that.
  const bool is_on_gpu = device_.is_gpu() && owner_->follower() == nullptr;
  if (const internal::Hold* hold = is_on_gpu ? owner_->hold() : nullptr) {
    if (hold->region != nullptr && !hold->birth.is_inherited()) hold->region->ReachPeers();
  }
  return base_ + layout_.offset();
}

bool Array::readonly() const { return readonly_ || (owner_ != nullptr && owner_->is_sealed); }

absl::Status Array::CheckUsable() const {
  return owner_ != nullptr ? owner_->CheckUsable() : Invalid("the buffer is closed");
}

absl::StatusOr<Array> Array::Index(absl::Span<const Subscript> subscripts) const {
  return WithLayout(*this, layout_.Index(subscripts));
}

absl::StatusOr<Array> Array::Permute(absl::Span<const int64_t> axes) const {
  return WithLayout(*this, layout_.Permute(axes));
}

absl::StatusOr<Array> Array::Reshape(absl::Span<const int64_t> shape) const {
  return WithLayout(*this, layout_.Reshape(shape));
}

absl::StatusOr<Array> Array::View(DType dtype) const {
  return WithLayout(*this, layout_.View(dtype));
}

absl::Status Copy(const Array& src, const Array& dst, const Conversion& how, Stream stream) {
  return Annotate("copy", CheckedCopy(src, dst, how, stream));
}

}  // namespace bufsrv
