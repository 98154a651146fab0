#include "client/cpp/call/manifest.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <string_view>

#include "absl/strings/match.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/buffer/private_memory.h"

namespace bufsrv::internal {
namespace {

using ring::kGpuSide;
using ring::kHostSide;

struct HeadSizes {
  uint64_t manifest;
  uint64_t text;
};

absl::Status MalformedMessage() { return Invalid("the message is malformed"); }

// Lays arrays out in one private allocation for each device.
class PrivateLayout {
 public:
  struct Place {
    Device device;
    Layout layout;
  };

  absl::StatusOr<Place> Add(Device device, DType dtype, const Dims& shape) {
    ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(dtype, shape));
    int64_t& end = bytes_[device.index()];
    ASSIGN_OR_RETURN(Layout layout, Layout::Strided(dtype, shape, dense.strides(), end));
    end += RoundUpToAlignment(dense.nbytes());
    return Place{device, std::move(layout)};
  }

  absl::Status Allocate() {
    for (const auto& [index, bytes] : bytes_) {
      ASSIGN_OR_RETURN(Array memory, AllocatePrivate({bytes}, DType::kUint8, Device::Cuda(index)));
      memory_.emplace(index, std::move(memory));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Array> ArrayAt(Place place) const {
    return WithLayout(memory_.at(place.device.index()), std::move(place.layout));
  }

 private:
  // Both are by the device's index.
  std::map<int, int64_t> bytes_;
  std::map<int, Array> memory_;
};

}  // namespace

absl::StatusOr<Manifest> Manifest::OfRequest(const Message& request) {
  const auto is_on_gpu = [](const Array& array) { return array.device().is_gpu(); };
  const auto first =
      std::ranges::find_if(request.arrays, is_on_gpu, &KeyedArrays::value_type::second);
  return Of(request, first != request.arrays.end() ? first->second.device() : Device::Cpu(),
            is_on_gpu);
}

absl::StatusOr<Manifest> Manifest::OfReply(const Message& reply, Device destination) {
  return Of(reply, destination, [&](const Array& array) {
    return destination.is_gpu() && array.device() == destination &&
           array.nbytes() >= kLeastBytesOnGpu;
  });
}

absl::StatusOr<Manifest> Manifest::Of(const Message& message, Device gpu,
                                      absl::FunctionRef<bool(const Array&)> is_for_gpu) {
  Manifest manifest;
  v1::Manifest described;
  described.set_kind(static_cast<v1::Manifest::Kind>(message.kind));
  for (const auto& [key, array] : message.arrays) {
    RETURN_IF_ERROR(array.CheckUsable());
    v1::Manifest::Entry& entry = *described.add_entries();
    entry.set_key(key);
    entry.set_dtype(static_cast<uint32_t>(array.dtype()));
    entry.mutable_shape()->Assign(array.shape().begin(), array.shape().end());
    entry.set_is_on_gpu(is_for_gpu(array));
    if (entry.is_on_gpu()) manifest.gpu_ = gpu;
  }
  if (manifest.gpu_.is_gpu()) {
    ASSIGN_OR_RETURN(*described.mutable_gpu(), DeviceToWire(gpu));
  }
  const HeadSizes sizes = {described.ByteSizeLong(), message.text.bytes.size()};
  manifest.head_.assign(reinterpret_cast<const char*>(&sizes), sizeof sizes);
  described.AppendToString(&manifest.head_);
  manifest.text_ = message.text;
  RETURN_IF_ERROR(manifest.Place(described));
  return manifest;
}

absl::StatusOr<Manifest> Manifest::Read(const Buffer& host) {
  const char* const data = reinterpret_cast<const char*>(AsOperand(host).base);
  const auto room = static_cast<uint64_t>(host.nbytes());
  HeadSizes sizes = {};
  if (host.device().is_gpu() || room < sizeof sizes) return MalformedMessage();
  std::memcpy(&sizes, data, sizeof sizes);
  if (sizes.manifest > std::min<uint64_t>(room, INT32_MAX) || sizes.text > room ||
      sizeof sizes + sizes.manifest + sizes.text > room) {
    return MalformedMessage();
  }
  Manifest manifest;
  manifest.head_.assign(data, sizeof sizes + sizes.manifest);
  if (sizes.text > 0) manifest.text_ = Text::Of({data + manifest.head_.size(), sizes.text});
  v1::Manifest described;
  if (!described.ParseFromArray(&manifest.head_[sizeof sizes], static_cast<int>(sizes.manifest))) {
    return MalformedMessage();
  }
  if (!described.gpu().empty()) {
    ASSIGN_OR_RETURN(manifest.gpu_, DeviceFromWire(described.gpu()));
  }
  RETURN_IF_ERROR(manifest.Place(described));
  return manifest;
}

absl::Status Manifest::Place(const v1::Manifest& described) {
  constexpr int64_t kMostBytes = int64_t{1} << 56;
  const bool is_one_array = described.kind() == v1::Manifest::KIND_ARRAY;
  if (!v1::Manifest::Kind_IsValid(described.kind()) ||
      (is_one_array && described.entries_size() != 1)) {
    return MalformedMessage();
  }
  kind_ = static_cast<Message::Kind>(described.kind());
  bytes_[kHostSide] = std::ssize(head_) + std::ssize(text_.bytes);
  entries_.reserve(described.entries_size());
  for (const v1::Manifest::Entry& entry : described.entries()) {
    if (entry.dtype() >= kDTypeCount || (entry.is_on_gpu() && !gpu_.is_gpu())) {
      return MalformedMessage();
    }
    ASSIGN_OR_RETURN(Layout layout,
                     Layout::Contiguous(static_cast<DType>(entry.dtype()), entry.shape()));
    const ring::Side side = entry.is_on_gpu() ? kGpuSide : kHostSide;
    const int64_t offset = RoundUpToAlignment(bytes_[side]);
    bytes_[side] = offset + layout.nbytes();
    if (bytes_[side] > kMostBytes) return Invalid("the arrays have more than 2^56 bytes");
    entries_.push_back({entry.key(), std::move(layout), side, offset});
  }
  return absl::OkStatus();
}

bool Manifest::Describes(const Buffer& host) const {
  if (host.device().is_gpu() || host.nbytes() < bytes_[kHostSide]) return false;
  const absl::string_view data(reinterpret_cast<const char*>(AsOperand(host).base), host.nbytes());
  return absl::StartsWith(data, head_) && absl::StartsWith(data.substr(head_.size()), text_.bytes);
}

uint32_t Manifest::signature() const {
  if (entries_.empty()) return 0;
  const std::hash<std::string_view> hash;  // Unlike Abseil's, it is the same in every process.
  return static_cast<uint32_t>(hash(head_) ^ hash({text_.bytes.data(), text_.bytes.size()})) | 1;
}

bool Manifest::Fits(const CallBuffers& buffers, ring::Side side) const {
  const SharedBuffer& buffer = buffers[side];
  return bytes_[side] == 0 ||
         (buffer && buffer->device() == device(side) && buffer->nbytes() >= bytes_[side]);
}

kernels::Operand Manifest::OperandOf(const Entry& entry, const CallBuffers& buffers) const {
  const SharedBuffer& buffer = buffers[entry.side];
  return {buffer ? AsOperand(*buffer).base + entry.offset : nullptr, entry.layout,
          device(entry.side)};
}

void Manifest::Write(const Message& message, const CallBuffers& buffers,
                     std::vector<kernels::Pair>& pairs) const {
  const Buffer& host = *buffers[kHostSide];
  auto* const start = reinterpret_cast<char*>(AsOperand(host).base);
  std::ranges::copy(text_.bytes, std::ranges::copy(head_, start).out);
  for (size_t index = 0; index < entries_.size(); ++index) {
    const Array& array = message.arrays[index].second;
    if (array.device().is_gpu() && entries_[index].side == kHostSide) Pin(host, array.device());
    pairs.push_back({AsOperand(array), OperandOf(entries_[index], buffers)});
  }
}

absl::StatusOr<std::vector<Message>> Manifest::Gather(absl::Span<const Source> sources, bool stacks,
                                                      std::optional<Device> device,
                                                      bool is_gpu_busy) {
  const absl::Span<const Source> distinct = sources.first(stacks ? 1 : sources.size());
  PrivateLayout memory;
  std::vector<PrivateLayout::Place> places;
  for (const auto& [manifest, buffers] : distinct) {
    for (const Entry& entry : manifest->entries_) {
      Dims shape = entry.layout.shape();
      if (stacks) shape.insert(shape.begin(), std::ssize(sources));
      ASSIGN_OR_RETURN(auto place, memory.Add(device.value_or(manifest->device(entry.side)),
                                              entry.layout.dtype(), shape));
      places.push_back(std::move(place));
    }
  }
  RETURN_IF_ERROR(memory.Allocate());

  std::vector<Message> messages;
  auto place = places.begin();
  for (const auto& [manifest, buffers] : distinct) {
    messages.push_back({manifest->kind_, {}, manifest->text_});
    for (const Entry& entry : manifest->entries_) {
      ASSIGN_OR_RETURN(Array array, memory.ArrayAt(std::move(*place++)));
      messages.back().arrays.emplace_back(entry.key, std::move(array));
    }
  }

  std::vector<kernels::Pair> pairs;
  for (size_t index = 0; index < sources.size(); ++index) {
    const auto& [manifest, buffers] = sources[index];
    if (!manifest->Fits(*buffers, kHostSide) || !manifest->Fits(*buffers, kGpuSide)) {
      return MalformedMessage();
    }
    auto target = messages[stacks ? 0 : index].arrays.begin();
    for (const Entry& entry : manifest->entries_) {
      const auto [base, whole, where] = AsOperand(target++->second);
      if (where.is_gpu() && entry.side == kHostSide) Pin(*(*buffers)[kHostSide], where);
      const int64_t row = stacks ? static_cast<int64_t>(index) * entry.layout.nbytes() : 0;
      pairs.push_back({manifest->OperandOf(entry, *buffers),
                       {base + whole.offset() + row, entry.layout, where}});
    }
  }
  RETURN_IF_ERROR(kernels::CopyMany(pairs, is_gpu_busy));
  return messages;
}

}  // namespace bufsrv::internal
