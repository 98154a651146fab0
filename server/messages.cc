#include "server/messages.h"

#include "common/status.h"
#include "common/wire.h"

namespace bufsrv::server {

absl::StatusOr<View> ReadSource(Store& store, const v1::Source& source) {
  if (source.buffer_case() == v1::Source::BUFFER_NOT_SET) {
    return Invalid("a source needs a name or an id");
  }
  Source read = {source.id()};
  if (source.has_name()) read.buffer = source.name();
  if (source.has_layout()) {
    ASSIGN_OR_RETURN(read.layout, FromWire(source.layout()));
  }
  return store.Resolve(read);
}

absl::StatusOr<Layout> ReadShape(const std::string& dtype, absl::Span<const int64_t> shape) {
  ASSIGN_OR_RETURN(const DType parsed, ParseDType(dtype));
  return Layout::Contiguous(parsed, shape);
}

absl::StatusOr<Target> ReadTarget(const v1::ConvertRequest& request, const View& first) {
  Target target;
  if (!request.dtype().empty()) {
    ASSIGN_OR_RETURN(target.dtype, ParseDType(request.dtype()));
  }
  const bool falls_back = request.device().empty() && !first.block->device.is_gpu();
  if (const std::string& device = falls_back ? request.fallback_device() : request.device();
      !device.empty()) {
    ASSIGN_OR_RETURN(target.device, DeviceFromWire(device));
  }
  return target;
}

std::string NameOf(Device device) { return DeviceToWire(device).value_or(""); }

void Describe(const View& view, v1::Buffer& out) {
  const Block& block = *view.block;
  out.set_id(block.id);
  out.set_device(NameOf(block.device));
  ToWire(view.layout, *out.mutable_layout());
  if (const Allocation* allocation = block.extent.allocation) {
    out.mutable_allocation()->set_id(allocation->id);
    out.mutable_allocation()->set_size(allocation->size);
    out.mutable_allocation()->set_ipc_handle(allocation->region->ipc_handle());
    out.set_allocation_offset(block.extent.offset);
  }
}

void Describe(const Entry& entry, v1::Buffer& out) {
  Describe(entry.view, out);
  out.set_name(entry.name);
  out.set_version(entry.version);
  ToWire(entry.metadata, *out.mutable_metadata());
}

}  // namespace bufsrv::server
