#include "kernels/gpu/resize/run.h"

#include <algorithm>

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"
#include "kernels/gpu/launch.h"

namespace bufsrv::kernels {
namespace {

// Copies whole words to device memory as kernel parameters. Unlike a copy from pageable memory, a
// launch never waits for the stream, and a captured graph stores the words by value.
absl::Status SendInParcels(const Queue& queue, const std::string& bytes, std::byte* dst) {
  ParcelParams parcel;
  for (size_t first = 0; first < bytes.size(); first += sizeof parcel.words) {
    parcel.dst = reinterpret_cast<uint64_t*>(dst + first);
    const size_t size =
        bytes.copy(reinterpret_cast<char*>(parcel.words), sizeof parcel.words, first);
    const Launch launch = {1, 1, static_cast<uint32_t>(size / sizeof *parcel.words), 0};
    RETURN_IF_ERROR(gpu::Check(Start(parcel, launch, queue.stream), "starting a kernel"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<GpuSize> SizeOf(int gpu) {
  GpuSize size = {};
  for (const auto& [value, attribute] :
       {std::pair(&size.multiprocessors, cudaDevAttrMultiProcessorCount),
        std::pair(&size.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor)}) {
    RETURN_IF_ERROR(
        gpu::Check(cudaDeviceGetAttribute(value, attribute, gpu), "asking about the GPU"));
  }
  return size;
}

absl::Status EnqueueResize(const Queue& queue, const ResizeJob& job, OnHost on_host) {
  ASSIGN_OR_RETURN(const GpuSize size, SizeOf(queue.gpu));
  const bool sees_boxes = on_host.boxes && (on_host.sources || job.scene.sources == nullptr);
  auto [params, launch] = PlanResize(job, sees_boxes, size);
  Scene& scene = params.scene;

  std::string bytes;
  // Appends the bytes, and returns their offset.
  const auto add = [&](bool is_needed, const void* data, size_t size) {
    const size_t first = bytes.size();
    if (is_needed) bytes.append(static_cast<const char*>(data), size);
    return first;
  };
  const bool is_long = job.pictures.size() > kInlinePictures;
  add(is_long, job.pictures.data(), job.pictures.size() * sizeof(Picture));
  const size_t boxes_at = add(on_host.boxes, scene.boxes, scene.results * 4 * sizeof(float));
  const size_t sources_at = add(on_host.sources, scene.sources, scene.results * sizeof(int64_t));
  std::optional<Scratch> table;
  if (!bytes.empty()) {
    ASSIGN_OR_RETURN(Scratch scratch, Scratch::Allocate(queue, std::ssize(bytes)));
    std::byte* const data = table.emplace(std::move(scratch)).data();
    RETURN_IF_ERROR(SendInParcels(queue, bytes, data));
    if (is_long) params.pictures = reinterpret_cast<const Picture*>(data);
    if (on_host.boxes) scene.boxes = reinterpret_cast<const float*>(data + boxes_at);
    if (on_host.sources) scene.sources = reinterpret_cast<const int64_t*>(data + sources_at);
  }

  for (; params.first_result < scene.results; params.first_result += launch.items) {
    launch.items = std::min<int64_t>(scene.results - params.first_result, kMaxStackItems);
    RETURN_IF_ERROR(gpu::Check(Start(params, launch, queue.stream), "starting a kernel"));
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::kernels
