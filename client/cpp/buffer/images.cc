#include "bufsrv/images.h"

#include <algorithm>
#include <vector>

#include "client/cpp/buffer/internals.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/runtime/fence.h"
#include "common/memory/cuda_streams.h"
#include "kernels/resize.h"

namespace bufsrv {
namespace {

// Returns every array of a resize, with `out` last, or the failure of one that may not be used.
absl::StatusOr<std::vector<const Array*>> ListArrays(absl::Span<const Image> images,
                                                     const Crops& crops, const Array& out) {
  std::vector<const Array*> arrays;
  arrays.reserve(images.size() + 3);
  const auto add = [&](const Array& array) {
    arrays.push_back(&array);
    return array.CheckUsable();
  };
  for (size_t index = 0; const auto& [pixels, chroma] : images) {
    absl::Status status = add(pixels);
    if (chroma) status.Update(add(*chroma));
    RETURN_IF_ERROR(AboutImage(index++, status));
  }
  if (crops.boxes) RETURN_IF_ERROR(Annotate("boxes", add(*crops.boxes)));
  if (crops.sources) RETURN_IF_ERROR(Annotate("sources", add(*crops.sources)));
  RETURN_IF_ERROR(add(out));
  return arrays;
}

std::optional<kernels::Operand> OperandIfAny(const std::optional<Array>& array) {
  if (!array) return std::nullopt;
  return internal::AsOperand(*array);
}

absl::Status CheckedResize(absl::Span<const Image> images, const Array& out, const Resizing& how,
                           const Crops& crops, Stream stream) {
  ASSIGN_OR_RETURN(const std::vector<const Array*> arrays, ListArrays(images, crops, out));
  if (out.readonly()) return Invalid("the destination is read-only");
  kernels::ResizeInput input = {{}, OperandIfAny(crops.boxes), OperandIfAny(crops.sources)};
  input.images.reserve(images.size());
  for (const Image& image : images) {
    input.images.push_back({internal::AsOperand(image.pixels), OperandIfAny(image.chroma)});
  }
  const kernels::Operand result = internal::AsOperand(out);
  const auto is_on_gpu = [](const Array* array) { return array->device().is_gpu(); };
  if (stream && gpu::MayQueueOn(*stream, out.device()) && kernels::CanQueueResize(input, result)) {
    internal::NoteStream(stream);
    for (const Array* array : arrays) {
      if (is_on_gpu(array)) internal::OwnerOf(*array)->exposed = true;
    }
    return kernels::ResizeOnStream(input, result, how, *stream);
  }
  const auto on_gpu = std::ranges::find_if(arrays, is_on_gpu);
  const Array& leader = on_gpu != arrays.end() ? **on_gpu : out;
  RETURN_IF_ERROR(internal::AwaitWork(leader.device(), stream));
  for (const Array* array : arrays) {
    if (!is_on_gpu(array)) internal::PinForCopy(*array, is_on_gpu(&out) ? out : leader);
  }
  return kernels::Resize(input, result, how);
}

}  // namespace

absl::Status Resize(absl::Span<const Image> images, const Array& out, const Resizing& how,
                    const Crops& crops, Stream stream) {
  return Annotate("resize", CheckedResize(images, out, how, crops, stream));
}

}  // namespace bufsrv
