#include "server/store/store.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/memory/cuda_driver.h"
#include "common/util/status.h"

namespace bufsrv::server {
namespace {

constexpr int kShown = 5;

std::string Largest(std::vector<std::pair<int64_t, std::string>> sizes) {
  if (sizes.empty()) return "none";
  const auto shown = sizes.begin() + std::min<int64_t>(std::ssize(sizes), kShown);
  std::partial_sort(sizes.begin(), shown, sizes.end(), std::greater());
  return absl::StrJoin(sizes.begin(), shown, ", ", [](std::string* out, const auto& item) {
    absl::StrAppend(out, item.second, " (", FormatBytes(item.first), ")");
  });
}

View Whole(const std::shared_ptr<Block>& block) {
  return {block, block->layout, block->table.load() != nullptr};
}

}  // namespace

Store::Store(Options options)
    : options_(std::move(options)),
      counter_(options_.counter_file),
      allocator_(options_.memory, counter_),
      catalog_(counter_, options_.journal, options_.max_names),
      holds_(allocator_, counter_, options_.max_clients),
      tickets_(options_.ticket_ttl, options_.max_references, counter_),
      channels_(catalog_, holds_, [this](Device device, const Layout& layout, uint64_t maker) {
        return Allocate(device, layout, {}, {.maker = maker});
      }) {}

std::vector<Device> Store::devices() const {
  std::vector<Device> served = {Device::Cpu()};
  // Without a GPU to serve, the driver is not even started.
  for (int index = 0; options_.gpus != std::set<int>() && index < gpu::Count(); ++index) {
    if (!options_.gpus || options_.gpus->contains(index)) served.push_back(Device::Cuda(index));
  }
  return served;
}

absl::StatusOr<View> Store::Resolve(const Source& source) {
  std::optional<View> view;
  if (const auto* name = std::get_if<std::string>(&source.buffer)) {
    ASSIGN_OR_RETURN(const EntryPtr entry, catalog_.Find(*name));
    view = entry->view;
  } else if (const auto block = allocator_.Find(std::get<uint64_t>(source.buffer))) {
    view = Whole(block);
  } else {
    return absl::NotFoundError(
        "the buffer is gone: nothing holds it, and any reference to it has been opened before or"
        " has expired (see --ticket-ttl)");
  }
  if (source.layout) {
    const auto [begin, end] = source.layout->extent();
    if (begin < 0 || end > view->block->layout.nbytes()) {
      return Invalid("the view covers bytes ", begin, " to ", end, " of a buffer that has ",
                     view->block->layout.nbytes());
    }
    view->layout = *source.layout;
    view->is_bundle = false;
  }
  return *std::move(view);
}

absl::Status Store::EnsureMapped(const View& view) {
  const Allocation* allocation = view.block->extent.allocation;
  return allocation != nullptr ? Watch(allocation->region->EnsureMapped()) : absl::OkStatus();
}

absl::StatusOr<View> Store::Allocate(Device device, const Layout& layout, const Patience& patience,
                                     Traits traits) {
  if (device.is_gpu() && options_.gpus && !options_.gpus->contains(device.index())) {
    return Unavailable("the daemon does not serve the GPU that it calls ", device.ToString(),
                       " (see --devices); use another device");
  }
  const auto block = allocator_.Allocate(device, layout, patience, traits);
  if (block.ok()) return Whole(*block);
  const absl::Status& status = block.status();
  if (absl::IsUnavailable(status)) return Watch(status);
  return absl::Status(status.code(), absl::StrCat(status.message(), ". ", DescribeHolders(device)));
}

std::string Store::DescribeHolders(Device device) {
  std::vector<std::pair<int64_t, std::string>> names;
  for (const EntryPtr& entry : catalog_.Largest(kShown, device)) {
    names.emplace_back(entry->view.layout.nbytes(), Quote(entry->name));
  }
  for (const ChannelFacts& channel : channels_.List("")) {
    if (channel.device == device) names.emplace_back(channel.bytes, Quote(channel.name));
  }
  std::vector<std::pair<int64_t, std::string>> pids;
  for (const Holding& holding : holds_.ByProcess()) {
    if (holding.device == device) {
      pids.emplace_back(holding.bytes, absl::StrCat("pid ", holding.pid));
    }
  }
  return absl::StrCat("Largest names: ", Largest(std::move(names)),
                      ". Largest holders: ", Largest(std::move(pids)));
}

absl::Status Store::Zero(const View& view) {
  const Block& block = *view.block;
  if (block.data() == nullptr) return absl::OkStatus();
  return Watch(kernels::Zero(block.data(), block.extent.size, block.device));
}

absl::Status Store::MakeBundle(uint64_t id, BundleTable table) {
  ASSIGN_OR_RETURN(const View view, Resolve({id}));
  ASSIGN_OR_RETURN(const Layout bytes, Layout::Contiguous(DType::kUint8, {table.bytes()}));
  if (view.layout != bytes) {
    return Invalid("these arrays need a buffer of uint8(", table.bytes(), ",), not of ",
                   DTypeName(view.layout.dtype()), FormatDims(view.layout.shape()));
  }
  std::shared_ptr<const BundleTable> none;
  if (!view.block->table.compare_exchange_strong(
          none, std::make_shared<const BundleTable>(std::move(table)))) {
    return Invalid("the buffer is a bundle already");
  }
  return absl::OkStatus();
}

absl::StatusOr<View> Store::AllocateResult(const View& source, absl::Span<const int64_t> shape,
                                           const Target& target, const Conversion& how) {
  ASSIGN_OR_RETURN(const Layout layout,
                   Layout::Contiguous(target.dtype.value_or(source.layout.dtype()), shape));
  RETURN_IF_ERROR(kernels::CheckCopy(source.layout, layout, how));
  return Allocate(target.device.value_or(source.block->device), layout, {}, target.traits);
}

absl::StatusOr<View> Store::Convert(const View& source, const Target& target,
                                    const Conversion& how) {
  ASSIGN_OR_RETURN(View result, AllocateResult(source, source.layout.shape(), target, how));
  RETURN_IF_ERROR(Copy(AsOperand(source), AsOperand(result), how));
  return result;
}

absl::StatusOr<View> Store::Stack(absl::Span<const View> sources, const Target& target,
                                  const Conversion& how) {
  if (sources.empty()) return Invalid("there is nothing to stack");
  const Layout& first = sources.front().layout;
  std::vector<kernels::Operand> operands;
  operands.reserve(sources.size());
  for (const View& source : sources) {
    if (source.layout.shape() != first.shape()) {
      return Invalid("source ", operands.size(), " has the shape ",
                     FormatDims(source.layout.shape()), " and source 0 has ",
                     FormatDims(first.shape()));
    }
    if (source.layout.dtype() != first.dtype() && !target.dtype) {
      return Invalid("source ", operands.size(), " is ", DTypeName(source.layout.dtype()),
                     " and source 0 is ", DTypeName(first.dtype()), "; name the result's dtype");
    }
    operands.push_back(AsOperand(source));
  }
  Dims shape = first.shape();
  shape.insert(shape.begin(), std::ssize(sources));
  ASSIGN_OR_RETURN(View result, AllocateResult(sources.front(), shape, target, how));
  RETURN_IF_ERROR(Watch(kernels::Stack(operands, AsOperand(result), how)));
  return result;
}

absl::Status Store::Copy(const kernels::Operand& src, const kernels::Operand& dst,
                         const Conversion& how) {
  return Watch(kernels::Copy(src, dst, how));
}

absl::Status Store::Watch(absl::Status status) const {
  if (!absl::IsUnavailable(status) || !gpu::Active()) return status;
  for (int index = 0; index < gpu::Count(); ++index) {
    if (!gpu::HasPrimaryContext(index)) continue;
    // A context that has failed gives its error to every later call.
    const auto scope = gpu::Scope::Enter(index);
    if (!scope.ok() || gpu::driver().ctx_synchronize() != CUDA_SUCCESS) {
      options_.on_gpu_failure(status);
    }
  }
  return status;
}

}  // namespace bufsrv::server
