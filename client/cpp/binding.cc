#include "client/cpp/binding.h"

#include <algorithm>
#include <vector>

#include "client/cpp/buffer/internals.h"
#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/runtime/fence.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/memory.h"
#include "common/wire/messages.h"

namespace bufsrv::binding {

void SetHooks(bool (*interrupted)(), bool (*capturing)()) {
  internal::hooks() = {interrupted, capturing};
}

absl::Status CloseEndpoints(bool lost) {
  const EndReason reason = lost ? EndReason::kLost : EndReason::kClosed;
  return internal::OpenEndpoints::Get().Close(/*session=*/nullptr, reason);
}

void KeepUntilRelease(const Buffer& frame, std::shared_ptr<void> object) {
  internal::OwnerOf(frame)->stream_owner = std::move(object);
}

absl::Status WaitForWork(Device device, Stream stream) {
  return internal::AwaitWork(device, stream);
}

absl::Status FollowProducer(Device device, uintptr_t producer, Stream stream) {
  ASSIGN_OR_RETURN(const internal::Fence fence, internal::Fence::Mark(device, producer));
  return stream ? fence.Precede(device, *stream) : fence.Wait({});
}

absl::StatusOr<Array> Clone(const Array& array, Device device) {
  ASSIGN_OR_RETURN(const Layout layout, Layout::Contiguous(array.dtype(), array.shape()));
  const std::unique_ptr<MemorySource> source =
      device.is_gpu() ? IpcMemory(device.index()) : HostMemory();
  ASSIGN_OR_RETURN(const std::shared_ptr<Region> region,
                   source->Allocate(std::max<int64_t>(layout.nbytes(), 1)));
  ASSIGN_OR_RETURN(Array clone, Array::Wrap(region->data(), layout, device, region));
  RETURN_IF_ERROR(Copy(array, clone));
  return clone;
}

absl::StatusOr<Bundle> EmptyBundle(const Client& client, absl::Span<const PlacedField> fields,
                                   const AllocateOptions& options) {
  std::vector<BundleTable::Entry> entries;
  entries.reserve(fields.size());
  for (const auto& [field, offset] : fields) {
    ASSIGN_OR_RETURN(BundleTable::Entry entry,
                     BundleTable::Place(field.key, field.shape, field.dtype, offset));
    entries.push_back(std::move(entry));
  }
  return (client.*internal::Access::kEmptyWithTable)(BundleTable::Of(std::move(entries)), options);
}

void SetLabel(Buffer& buffer, std::string name, uint64_t version, Metadata metadata) {
  internal::SetLabel(buffer, std::move(name), version, std::move(metadata));
}

void SetLabel(Bundle& bundle, std::string name, uint64_t version, Metadata metadata) {
  internal::SetLabel(internal::BytesOf(bundle), std::move(name), version, std::move(metadata));
}

absl::StatusOr<std::string> PlaceOf(Device device) { return DeviceToWire(device); }

absl::StatusOr<Device> DeviceAt(const std::string& place) { return DeviceFromWire(place); }

}  // namespace bufsrv::binding
