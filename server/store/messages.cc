#include "server/store/messages.h"

#include "common/memory/cuda_driver.h"

namespace bufsrv::server {

absl::StatusOr<Layout> ReadShape(const std::string& dtype, absl::Span<const int64_t> shape) {
  ASSIGN_OR_RETURN(const DType parsed, ParseDType(dtype));
  return Layout::Contiguous(parsed, shape);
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
