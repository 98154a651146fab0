// What bufsrv.ray needs to rebuild a Buffer or a Bundle in another daemon.

#include "bufsrv/client.h"
#include "client/cpp/binding.h"
#include "client/python/src/sharing.h"
#include "common/util/text.h"

namespace bufsrv::python {
namespace {

// A key, a shape, a dtype and an offset for each array.
using Table = std::vector<std::tuple<std::string, std::vector<int64_t>, std::string, int64_t>>;

Table TableOf(const Bundle& bundle) {
  Table table;
  table.reserve(bundle.size());
  for (size_t index = 0; index < bundle.size(); ++index) {
    const std::string& key = bundle.key(index);
    const Layout layout = Unwrap(bundle.Get(key)).layout();
    table.emplace_back(key, std::vector(layout.shape().begin(), layout.shape().end()),
                       DTypeName(layout.dtype()), layout.offset());
  }
  return table;
}

Bundle EmptyBundle(const Client& client, const Table& table, nb::handle device, nb::handle timeout,
                   bool readonly) {
  const AllocateOptions options = {
      .device = ToDevice(device), .timeout = ToTimeout(timeout), .readonly = readonly};
  std::vector<binding::PlacedField> fields;
  fields.reserve(table.size());
  for (const auto& [key, shape, dtype, offset] : table) {
    fields.push_back({{key, Dims(shape.begin(), shape.end()), Unwrap(ParseDType(dtype))}, offset});
  }
  return Blocking([&] { return binding::EmptyBundle(client, fields, options); });
}

std::tuple<Array, uintptr_t, int64_t> MapForTransfer(const Buffer& buffer) {
  binding::Transferable mapped = Blocking([&] { return binding::MapForTransfer(buffer); });
  return {std::move(mapped.array), mapped.allocation, mapped.allocation_bytes};
}

template <typename T>
void SetLabel(T& stored, std::string name, uint64_t version, Metadata metadata) {
  binding::SetLabel(MutableMemoryOf(stored), std::move(name), version, std::move(metadata));
}

// "cpu" or a GPU's UUID, which mean the same to every process of a machine.
std::string PlaceOf(nb::handle name) {
  return Unwrap(binding::PlaceOf(name.is_none() ? Device::Current() : ToDevice(name)));
}

// None for a GPU that this process does not see.
std::optional<std::string> DeviceAt(const std::string& place) {
  const absl::StatusOr<Device> device = binding::DeviceAt(place);
  return device.ok() ? std::optional(device->ToString()) : std::nullopt;
}

}  // namespace

void BindCluster(nb::module_& module) {
  module.def("table_of", TableOf)
      .def("empty_bundle", EmptyBundle)
      .def("map_for_transfer", MapForTransfer)
      .def("seal", [](const Buffer& buffer) { Blocking([&] { return binding::Seal(buffer); }); })
      .def("daemon_of",
           [](const Buffer& buffer) { return ToBytes(Unwrap(binding::AddressOf(buffer))); })
      .def("check_name", [](nb::handle name) { Unwrap(CheckName(ToName(name))); })
      .def("set_label", SetLabel<Buffer>)
      .def("set_label", SetLabel<Bundle>)
      .def("place_of", PlaceOf)
      .def("device_at", DeviceAt);
}

}  // namespace bufsrv::python
