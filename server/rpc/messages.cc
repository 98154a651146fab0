#include "server/rpc/messages.h"

#include "common/memory/cuda_driver.h"
#include "common/util/image_list.h"
#include "common/util/status.h"
#include "common/wire/messages.h"

namespace bufsrv::server {
namespace {

template <typename Request>
absl::StatusOr<Target> TargetOf(const Request& request) {
  Target target = {.traits = ReadTraits(request)};
  if (request.has_holder()) target.request = ReadRequestId(request.holder());
  if (request.has_name()) target.name = request.name();
  if (!request.dtype().empty()) {
    ASSIGN_OR_RETURN(target.dtype, ParseDType(request.dtype()));
  }
  if (!request.device().empty()) {
    ASSIGN_OR_RETURN(target.device, ReadDevice(request.device()));
  } else if (!request.fallback_device().empty()) {
    target.fallback = ReadDevice(request.fallback_device());
  }
  return target;
}

absl::StatusOr<ResizeOrder::Image> ReadImage(const v1::Image& image) {
  ASSIGN_OR_RETURN(Source pixels, ReadSource(image.pixels()));
  if (!image.has_chroma()) return ResizeOrder::Image{std::move(pixels)};
  ASSIGN_OR_RETURN(Source chroma, ReadSource(image.chroma()));
  return ResizeOrder::Image{std::move(pixels), std::move(chroma)};
}

}  // namespace

absl::StatusOr<Wanted> ReadWanted(const v1::GetRequest& request) {
  ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutFromWire(request.timeout_seconds()));
  return Wanted{request.name(), request.newer_than(), ReadRequestId(request.holder()),
                timeout,        request.must_exist(), request.unmaps_at_release()};
}

absl::StatusOr<NewBuffer> ReadNewBuffer(const v1::AllocateRequest& request) {
  ASSIGN_OR_RETURN(Layout layout, ReadShape(request.dtype(), request.shape()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(request.device()));
  ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutFromWire(request.timeout_seconds()));
  return NewBuffer{{device, std::move(layout), ReadTraits(request)}, request.zero(), timeout};
}

absl::StatusOr<Source> ReadSource(const v1::Source& source) {
  if (source.buffer_case() == v1::Source::BUFFER_NOT_SET) {
    return Invalid("a source needs a name or an id");
  }
  Source read = {source.id()};
  if (source.has_name()) read.buffer = source.name();
  if (source.has_layout()) {
    ASSIGN_OR_RETURN(read.layout, FromWire(source.layout()));
  }
  return read;
}

absl::StatusOr<Layout> ReadShape(const std::string& dtype, absl::Span<const int64_t> shape) {
  ASSIGN_OR_RETURN(const DType parsed, ParseDType(dtype));
  return Layout::Contiguous(parsed, shape);
}

absl::StatusOr<Target> ReadTarget(const v1::ConvertRequest& request) { return TargetOf(request); }
absl::StatusOr<Target> ReadTarget(const v1::ResizeRequest& request) { return TargetOf(request); }

absl::StatusOr<ResizeOrder> ReadResizeOrder(const v1::ResizeRequest& request) {
  RETURN_IF_ERROR(CheckImageCount(request.images_size()));
  ResizeOrder order = {.images = {}, .height = request.height(), .width = request.width()};
  order.images.reserve(request.images_size());
  for (const v1::Image& each : request.images()) {
    absl::StatusOr<ResizeOrder::Image> image = ReadImage(each);
    RETURN_IF_ERROR(AboutImage(order.images.size(), image.status()));
    order.images.push_back(*std::move(image));
  }
  if (request.has_boxes()) {
    ASSIGN_OR_RETURN(order.boxes, Annotate("boxes", ReadSource(request.boxes())));
  }
  if (request.has_sources()) {
    ASSIGN_OR_RETURN(order.sources, Annotate("sources", ReadSource(request.sources())));
  }
  ASSIGN_OR_RETURN(order.how, FromWire(request.resizing()));
  return order;
}

absl::StatusOr<Device> ReadDevice(const std::string& name) {
  absl::StatusOr<Device> device = DeviceFromWire(name);
  if (!absl::IsUnavailable(device.status())) return device;
  if (const absl::Status driver = gpu::CheckDriver(); !driver.ok()) {
    return Unavailable("for the daemon, ", driver.message(), ". Once that is mended, restart it");
  }
  return Unavailable(
      Quote(name), " is not among the ", gpu::Count(),
      " GPUs that the daemon sees: it was started with another CUDA_VISIBLE_DEVICES, or for "
      "another MIG instance, Slurm job or container. For a daemon of your own, set BUFSRV_ADDRESS "
      "to a new folder, and run `bufsrv serve --detach`");
}

absl::StatusOr<WriterRequest> ReadWriter(const v1::OpenWriterRequest& request) {
  ASSIGN_OR_RETURN(const Mode mode, FromWire(request.mode()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(request.device()));
  return WriterRequest{
      .id = ReadRequestId(request.holder()),
      .name = request.name(),
      .slot_bytes = request.slot_bytes(),
      .slots = request.slots(),
      .mode = mode,
      .device = device,
      .reset = request.has_reset() ? std::optional(request.reset()) : std::nullopt};
}

void Describe(const View& view, v1::Buffer& out) {
  const Block& block = *view.block;
  out.set_id(block.id);
  out.set_device(NameOf(block.device));
  ToWire(view.layout, *out.mutable_layout());
  if (view.is_bundle) {
    out.set_arrays(block.table()->entries().size());
    out.set_table_hash(block.table()->hash());
  }
  block.traits.Describe(out);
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
