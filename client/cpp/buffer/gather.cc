#include "client/cpp/buffer/gather.h"

#include <algorithm>
#include <bit>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/buffer/fill.h"
#include "client/cpp/buffer/found_memory.h"
#include "client/cpp/buffer/put.h"
#include "client/cpp/buffer/sharing.h"

namespace bufsrv::internal {
namespace {

// Kernels need 16 bytes. More is worth up to a sixteenth of the array's size.
int64_t AlignmentOf(const Wanted& wanted) {
  const auto share = static_cast<int64_t>(std::bit_floor<uint64_t>(wanted.array.nbytes() / 16));
  return std::max(std::clamp<int64_t>(share, 16, kBufferAlignment), wanted.least_alignment);
}

class Gatherer {
 public:
  Gatherer(Session& session, absl::Span<const Wanted> arrays, const AllocateOptions& options,
           const Interruption& interruption)
      : session_(session), arrays_(arrays), options_(options), interruption_(interruption) {
    places_.resize(arrays.size());
  }

  absl::StatusOr<Gathered> Run() && {
    std::map<int, std::vector<size_t>> copied;  // by device
    for (size_t index = 0; index < arrays_.size(); ++index) {
      RETURN_IF_ERROR(arrays_[index].array.CheckUsable());
      ASSIGN_OR_RETURN(const bool stays, LeaveInPlace(index));
      if (!stays) copied[arrays_[index].device.index()].push_back(index);
    }
    ASSIGN_OR_RETURN(const Fence written, Fence::Mark(Device::Cpu(), {}));
    for (const auto& [device, indices] : copied) RETURN_IF_ERROR(CopyTogether(indices, written));
    result_.views.reserve(places_.size());
    for (Place& place : places_) {
      ASSIGN_OR_RETURN(Buffer view,
                       WithLayout(result_.buffers[place.buffer], std::move(place.layout)));
      result_.views.push_back(std::move(view));
      result_.indices.push_back(place.buffer);
    }
    return std::move(result_);
  }

 private:
  struct Place {
    size_t buffer = 0;
    absl::StatusOr<Layout> layout;
  };

  bool IsFit(const Buffer& buffer) const {
    const Hold& hold = Hold::Of(buffer);
    return hold.session->connection().daemon_id() == session_.connection().daemon_id() &&
           (buffer.readonly() || !options_.readonly) && (hold.is_durable || !options_.durable) &&
           (hold.is_evictable || !options_.evictable);
  }

  // Returns the memory's index among the result's buffers, or nothing if its arrays are copied.
  absl::StatusOr<std::optional<size_t>> Adopt(const FoundMemory& memory) {
    ASSIGN_OR_RETURN(Buffer bytes, memory.Bytes());
    if (memory.is_slot() || !IsFit(bytes)) return std::nullopt;
    if (memory.is_follower()) {
      ASSIGN_OR_RETURN(const std::string reference, Share(bytes, Part::kView, {}, /*opens=*/0));
      ASSIGN_OR_RETURN(bytes, Buffer::Open(reference));
    }
    result_.buffers.push_back(std::move(bytes));
    return result_.buffers.size() - 1;
  }

  // Gives the array its present place, unless it must be copied. Returns whether it did.
  absl::StatusOr<bool> LeaveInPlace(size_t index) {
    const auto [base, layout, device] = AsOperand(arrays_[index].array);
    const auto [begin, end] = layout.extent();
    const std::optional<FoundMemory> memory = FoundMemory::At(base + begin, end - begin);
    if (!memory || device != arrays_[index].device) return false;
    const auto [known, is_new] = adopted_.try_emplace(memory->identity(), *memory, std::nullopt);
    std::optional<size_t>& buffer = known->second.second;
    if (is_new) {
      ASSIGN_OR_RETURN(buffer, Adopt(*memory));
    }
    if (!buffer) return false;
    // Some frameworks report any stride for an axis of size 1.
    ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(layout.dtype(), layout.shape()));
    const Dims& strides = (layout.IsContiguous() ? dense : layout).strides();
    places_[index] = {*buffer, Layout::Strided(layout.dtype(), layout.shape(), strides,
                                               memory->OffsetOf(base + layout.offset()))};
    return true;
  }

  // Copies the arrays with these indices, which are for one device, once `written` has ended.
  absl::Status CopyTogether(absl::Span<const size_t> indices, const Fence& written) {
    int64_t bytes = 0;
    for (const size_t index : indices) {
      const Array& array = arrays_[index].array;
      ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(array.dtype(), array.shape()));
      const int64_t alignment = AlignmentOf(arrays_[index]);
      const int64_t offset = (bytes + alignment - 1) / alignment * alignment;
      places_[index] = {result_.buffers.size(),
                        Layout::Strided(dense.dtype(), dense.shape(), dense.strides(), offset)};
      RETURN_IF_ERROR(places_[index].layout.status());
      bytes = offset + dense.nbytes();
    }
    AllocateOptions options = options_;
    options.device = arrays_[indices.front()].device;
    ASSIGN_OR_RETURN(Buffer buffer, Allocate(session_, {bytes}, DType::kUint8, options,
                                             /*zero=*/false, interruption_));
    std::vector<kernels::Pair> pairs;
    pairs.reserve(indices.size());
    for (const size_t index : indices) {
      if (const Array& array = arrays_[index].array; array.nbytes() > 0) {
        pairs.push_back(
            {AsOperand(array), {AsOperand(buffer).base, *places_[index].layout, buffer.device()}});
      }
    }
    RETURN_IF_ERROR(written.Wait(interruption_));
    RETURN_IF_ERROR(FillEntries(pairs, [] { return absl::OkStatus(); }));
    RETURN_IF_ERROR(Seal(buffer));
    result_.buffers.push_back(std::move(buffer));
    return absl::OkStatus();
  }

  Session& session_;
  const absl::Span<const Wanted> arrays_;
  const AllocateOptions& options_;
  const Interruption& interruption_;
  // By identity, which the memory keeps from being reused: what Adopt() gave.
  absl::flat_hash_map<const void*, std::pair<FoundMemory, std::optional<size_t>>> adopted_;
  std::vector<Place> places_;  // for each array
  Gathered result_;
};

}  // namespace

absl::StatusOr<Gathered> Gather(Session& session, absl::Span<const Wanted> arrays,
                                const AllocateOptions& options, const Interruption& interruption) {
  return Gatherer(session, arrays, options, interruption).Run();
}

}  // namespace bufsrv::internal
