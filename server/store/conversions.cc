// The Store's verbs that run kernels.
#include <algorithm>
#include <vector>

#include "common/util/image_list.h"
#include "common/util/status.h"
#include "kernels/resize.h"
#include "server/store/store.h"

namespace bufsrv::server {
namespace {

// Pins the host's side of a copy to or from a GPU, if that memory has crossed before.
void PinIfCrossingAgain(const View& src, const View& dst) {
  const auto [host, gpu] =
      src.block->device.is_gpu() ? std::pair(&dst, &src) : std::pair(&src, &dst);
  const Allocation* const allocation = host->block->extent.allocation;
  if (allocation != nullptr && gpu->block->device.is_gpu() &&
      allocation->region->CountCrossing(host->layout.nbytes())) {
    allocation->region->Pin(gpu->block->device.index(), Region::PinLimit::kQuarterOfHost);
  }
}

}  // namespace

absl::Status Store::EnsureMapped(const View& view) {
  const Allocation* const allocation = view.block->extent.allocation;
  if (allocation == nullptr) return absl::OkStatus();
  return CheckContexts(allocation->region->EnsureMapped());
}

absl::StatusOr<View> Store::ResolveOperand(const Source& source) {
  ASSIGN_OR_RETURN(View view, Resolve(source));
  if (view.is_bundle) {
    const auto* const name = std::get_if<std::string>(&source.buffer);
    return Invalid(name != nullptr ? Quote(*name) : "the source",
                   " is a bundle; get it, and pass one of its arrays");
  }
  RETURN_IF_ERROR(EnsureMapped(view));
  return view;
}

absl::Status Store::CheckTarget(const Target& target) {
  if (!target.request && !target.name) return Invalid("the result needs a holder or a name");
  if (target.name) RETURN_IF_ERROR(CheckName(*target.name));
  return target.request ? holds_.CheckSession(target.request->session) : absl::OkStatus();
}

absl::StatusOr<View> Store::MakeResult(const View& source, absl::Span<const int64_t> shape,
                                       const Target& target, const Conversion& how) {
  ASSIGN_OR_RETURN(const Layout layout,
                   Layout::Contiguous(target.dtype.value_or(source.layout.dtype()), shape));
  RETURN_IF_ERROR(kernels::CheckCopy(source.layout, layout, how));
  return PlaceResult(source.block->device, layout, target);
}

absl::StatusOr<View> Store::PlaceResult(Device near, const Layout& layout, const Target& target) {
  Device device = target.device.value_or(near);
  if (!target.device && !device.is_gpu()) {
    ASSIGN_OR_RETURN(device, target.fallback);
  }
  Traits traits = target.traits;
  traits.maker = target.request ? target.request->session : 0;
  return MakeBuffer({device, layout, traits});
}

absl::StatusOr<EntryPtr> Store::Deliver(View result, const Target& target) {
  if (target.request) RETURN_IF_ERROR(holds_.Grant(*target.request, result.block));
  result.block->is_sealed = target.traits.readonly;
  Entry delivered = {result, target.name.value_or(""), /*version=*/0, {}};
  if (target.name) {
    ASSIGN_OR_RETURN(const EntryPtr published, PublishEntry(delivered));
    delivered.version = published->version;
  }
  return std::make_shared<const Entry>(std::move(delivered));
}

absl::StatusOr<EntryPtr> Store::Convert(const Source& source, const Target& target,
                                        const Conversion& how) {
  RETURN_IF_ERROR(CheckTarget(target));
  ASSIGN_OR_RETURN(const View view, ResolveOperand(source));
  ASSIGN_OR_RETURN(View result, MakeResult(view, view.layout.shape(), target, how));
  PinIfCrossingAgain(view, result);
  RETURN_IF_ERROR(CheckContexts(kernels::Copy(AsOperand(view), AsOperand(result), how)));
  return Deliver(std::move(result), target);
}

absl::StatusOr<EntryPtr> Store::Stack(absl::Span<const Source> sources, const Target& target,
                                      const Conversion& how) {
  if (sources.empty()) return Invalid("there is nothing to stack");
  RETURN_IF_ERROR(CheckTarget(target));
  std::vector<View> views;
  views.reserve(sources.size());
  for (const Source& source : sources) {
    ASSIGN_OR_RETURN(View view, ResolveOperand(source));
    views.push_back(std::move(view));
  }
  const Layout& first = views.front().layout;
  std::vector<kernels::Operand> operands;
  operands.reserve(views.size());
  for (const View& source : views) {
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
  shape.insert(shape.begin(), std::ssize(views));
  ASSIGN_OR_RETURN(View result, MakeResult(views.front(), shape, target, how));
  for (const View& source : views) PinIfCrossingAgain(source, result);
  RETURN_IF_ERROR(CheckContexts(kernels::Stack(operands, AsOperand(result), how)));
  return Deliver(std::move(result), target);
}

absl::StatusOr<EntryPtr> Store::Resize(const ResizeOrder& order, const Target& target) {
  if (!target.dtype) return Invalid("the result needs a dtype");
  RETURN_IF_ERROR(CheckTarget(target));
  std::vector<View> views;  // Operands refer to these, so it must never grow past its reserve.
  views.reserve(2 * order.images.size() + 2);
  const auto resolve = [&](const Source& source) -> absl::Status {
    ASSIGN_OR_RETURN(View view, ResolveOperand(source));
    views.push_back(std::move(view));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(ForEachPlane(order.images, resolve));
  const absl::Span<const View> planes = views;
  kernels::ResizeInput input;
  input.images.reserve(order.images.size());
  for (const View* next = planes.data(); const ResizeOrder::Image& image : order.images) {
    input.images.push_back({AsOperand(*next++)});
    if (image.chroma) input.images.back().chroma.emplace(AsOperand(*next++));
  }
  if (order.boxes) {
    RETURN_IF_ERROR(Annotate("boxes", resolve(*order.boxes)));
    input.boxes.emplace(AsOperand(views.back()));
  }
  if (order.sources) {
    RETURN_IF_ERROR(Annotate("sources", resolve(*order.sources)));
    input.sources.emplace(AsOperand(views.back()));
  }
  ASSIGN_OR_RETURN(const Layout layout, kernels::ResizedLayout(input, order.height, order.width,
                                                               *target.dtype, order.how));
  const auto* const on_gpu =
      std::ranges::find_if(planes, [](const View& plane) { return plane.block->device.is_gpu(); });
  const Device near = on_gpu != planes.end() ? on_gpu->block->device : Device::Cpu();
  ASSIGN_OR_RETURN(View result, PlaceResult(near, layout, target));
  if (result.block->device.is_gpu()) {
    for (const View& plane : planes) PinIfCrossingAgain(plane, result);
  } else if (near.is_gpu()) {
    PinIfCrossingAgain(*on_gpu, result);
  }
  RETURN_IF_ERROR(CheckContexts(kernels::Resize(input, AsOperand(result), order.how)));
  return Deliver(std::move(result), target);
}

absl::Status Store::Copy(const Source& src, const Source& dst, const Conversion& how) {
  ASSIGN_OR_RETURN(const View from, ResolveOperand(src));
  ASSIGN_OR_RETURN(const View to, ResolveOperand(dst));
  if (to.block->is_sealed) return Invalid("the destination is read-only");
  PinIfCrossingAgain(from, to);
  return CheckContexts(kernels::Copy(AsOperand(from), AsOperand(to), how));
}

absl::Status Store::CopyBytes(const kernels::Operand& src, const kernels::Operand& dst) {
  return CheckContexts(kernels::Copy(src, dst, {}));
}

}  // namespace bufsrv::server
