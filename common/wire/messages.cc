#include "common/wire/messages.h"

#include <cmath>

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"

namespace bufsrv {
namespace {

constexpr size_t kPageEntries = 2000;  // under gRPC's default of 4 MiB, whatever the keys

std::optional<std::string> TakeLine(absl::string_view& text) {
  const size_t end = text.find('\n');
  if (end == absl::string_view::npos) return std::nullopt;
  return std::string(std::exchange(text, text.substr(end + 1)).substr(0, end));
}

}  // namespace

void ToWire(const Layout& layout, v1::Layout& out) {
  out.set_dtype(DTypeName(layout.dtype()));
  out.mutable_shape()->Assign(layout.shape().begin(), layout.shape().end());
  out.mutable_strides()->Assign(layout.strides().begin(), layout.strides().end());
  out.set_offset(layout.offset());
}

void ToWire(const Layout& layout, v1::ListResponse::Entry& out) {
  ToWire(layout, *out.mutable_layout());
  if (!IsOpaque(layout.dtype())) return;
  out.set_opaque_dtype(DTypeName(layout.dtype()));
  out.mutable_layout()->set_dtype(DTypeName(DType::kUint8));
}

absl::StatusOr<Layout> FromWire(const v1::ListResponse::Entry& entry) {
  v1::Layout layout = entry.layout();
  if (!entry.opaque_dtype().empty()) layout.set_dtype(entry.opaque_dtype());
  return FromWire(layout);
}

absl::StatusOr<Layout> FromWire(const v1::Layout& layout) {
  ASSIGN_OR_RETURN(const DType dtype, ParseDType(layout.dtype()));
  if (layout.offset() > INT64_MAX) {
    return Invalid("the offset ", layout.offset(), " is out of range");
  }
  const auto offset = static_cast<int64_t>(layout.offset());
  if (!layout.strides().empty()) {
    return Layout::Strided(dtype, layout.shape(), layout.strides(), offset);
  }
  ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(dtype, layout.shape()));
  return Layout::Strided(dtype, dense.shape(), dense.strides(), offset);
}

size_t CountPages(const BundleTable& table) { return table.entries().size() / kPageEntries + 1; }

void ToWire(const BundleTable& table, size_t page, v1::Contents& out) {
  for (const auto& [key, layout] :
       absl::MakeSpan(table.entries()).subspan(page * kPageEntries, kPageEntries)) {
    out.mutable_keys()->append(key).push_back('\n');
    out.mutable_dtypes()->append(DTypeName(layout.dtype())).push_back('\n');
    out.add_ranks(layout.rank());
    for (const int64_t size : layout.shape()) out.add_sizes(size);
    out.add_offsets(layout.offset());
  }
}

absl::Status AppendPage(const v1::Contents& page, std::vector<BundleTable::Entry>& entries) {
  RETURN_IF_ERROR(CheckArrayCount(entries.size() + page.ranks_size()));
  const auto uneven = [] { return Invalid("the columns of the contents differ in length"); };
  if (page.offsets_size() != page.ranks_size()) return uneven();
  absl::string_view keys = page.keys();
  absl::string_view dtypes = page.dtypes();
  absl::Span<const int64_t> sizes = page.sizes();
  for (int index = 0; index < page.ranks_size(); ++index) {
    std::optional<std::string> key = TakeLine(keys);
    const std::optional<std::string> type = TakeLine(dtypes);
    const size_t rank = page.ranks(index);
    if (!key || !type || rank > sizes.size()) return uneven();
    ASSIGN_OR_RETURN(const DType dtype, ParseDType(*type));
    ASSIGN_OR_RETURN(
        BundleTable::Entry entry,
        BundleTable::Place(*std::move(key), sizes.first(rank), dtype, page.offsets(index)));
    entries.push_back(std::move(entry));
    sizes.remove_prefix(rank);
  }
  return keys.empty() && dtypes.empty() && sizes.empty() ? absl::OkStatus() : uneven();
}

void ToWire(const Conversion& conversion, v1::Conversion& out) {
  out.mutable_scale()->Assign(conversion.scale.begin(), conversion.scale.end());
  out.mutable_offset()->Assign(conversion.offset.begin(), conversion.offset.end());
  if (conversion.axis) out.set_axis(*conversion.axis);
  out.set_rounding(conversion.rounding == Rounding::kNearestEven ? v1::ROUNDING_NEAREST_EVEN
                                                                 : v1::ROUNDING_TRUNCATE);
}

absl::StatusOr<Conversion> FromWire(const v1::Conversion& conversion) {
  if (!v1::Rounding_IsValid(conversion.rounding())) {
    return Invalid("the rounding ", conversion.rounding(), " is unknown");
  }
  return Conversion{
      .scale = {conversion.scale().begin(), conversion.scale().end()},
      .offset = {conversion.offset().begin(), conversion.offset().end()},
      .axis = conversion.has_axis() ? std::optional(conversion.axis()) : std::nullopt,
      .rounding = conversion.rounding() == v1::ROUNDING_NEAREST_EVEN ? Rounding::kNearestEven
                                                                     : Rounding::kTruncate,
  };
}

absl::StatusOr<Mode> FromWire(v1::Mode mode) {
  if (!v1::Mode_IsValid(mode)) return Invalid("the mode ", mode, " is unknown");
  return static_cast<Mode>(mode);
}

absl::StatusOr<std::string> DeviceToWire(Device device) {
  if (!device.is_gpu()) return "cpu";
  RETURN_IF_ERROR(gpu::CheckIndex(device.index()));
  return gpu::Uuid(device.index());
}

absl::StatusOr<Device> DeviceFromWire(const std::string& device) {
  if (device == "cpu") return Device::Cpu();
  if (!device.starts_with("GPU-")) {
    return Invalid("the device ", Quote(device), " is neither 'cpu' nor a GPU's UUID");
  }
  ASSIGN_OR_RETURN(const int index, gpu::IndexOf(device));
  return Device::Cuda(index);
}

std::string LocalDeviceName(const std::string& device) {
  const absl::StatusOr<Device> local = DeviceFromWire(device);
  return local.ok() ? local->ToString() : device;
}

absl::StatusOr<absl::Duration> TimeoutFromWire(double seconds) {
  if (std::isnan(seconds) || seconds < 0) {
    return Invalid("the timeout is ", seconds, "; it must be 0 or more seconds");
  }
  return absl::Seconds(seconds);
}

}  // namespace bufsrv
