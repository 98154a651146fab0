#include "kernels/gpu/run.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"
#include "kernels/gpu/batch_kernel.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/resize/plan.h"

namespace bufsrv::kernels {
namespace {

absl::Status StartOn(const Queue& queue, const auto& params, const Launch& launch) {
  return gpu::Check(Start(params, launch, queue.stream), "starting a kernel");
}

// Returns a copy of `values` on the GPU.
template <typename T>
absl::StatusOr<Scratch> Upload(const Queue& queue, absl::Span<const T> values) {
  // A graph would keep the address of `values`, and read it after it is gone.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(queue.stream, &capture);
  if (capture != cudaStreamCaptureStatusNone) {
    return Invalid(
        "a graph capture has no room for so long a scale or offset; 16 numbers always fit");
  }
  const size_t bytes = values.size() * sizeof(T);
  ASSIGN_OR_RETURN(Scratch copy, AllocateScratch(queue, static_cast<int64_t>(bytes)));
  RETURN_IF_ERROR(gpu::Check(
      cudaMemcpyAsync(copy.get(), values.data(), bytes, cudaMemcpyHostToDevice, queue.stream),
      "copying a table to the GPU"));
  return copy;
}

absl::Status EnqueuePlan(const Queue& queue, Plan& plan) {
  Scratch table;
  if (!plan.table.empty()) {
    ASSIGN_OR_RETURN(table, Upload<uint32_t>(queue, plan.table));
  }
  plan.common().scaling.table = table.get();
  return std::visit([&](const auto& params) { return StartOn(queue, params, plan.launch); },
                    plan.params);
}

// Copies whole words to device memory as kernel parameters. Unlike a copy from pageable memory, a
// launch never waits for the stream, and a captured graph stores the words by value.
absl::Status SendInParcels(const Queue& queue, const std::string& bytes, std::byte* dst) {
  ParcelParams parcel;
  for (size_t first = 0; first < bytes.size(); first += sizeof parcel.words) {
    parcel.dst = reinterpret_cast<uint64_t*>(dst + first);
    const size_t size =
        bytes.copy(reinterpret_cast<char*>(parcel.words), sizeof parcel.words, first);
    const Launch launch = {1, 1, static_cast<uint32_t>(size / sizeof *parcel.words), 0};
    RETURN_IF_ERROR(StartOn(queue, parcel, launch));
  }
  return absl::OkStatus();
}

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

}  // namespace

absl::StatusOr<gpu::Scope> EnterContextOf(const Queue& queue) {
  ASSIGN_OR_RETURN(CUcontext context, gpu::ContextOf(queue.stream, queue.gpu));
  ASSIGN_OR_RETURN(gpu::Scope scope, gpu::Scope::Enter(context));
  if (const Device streams = Device::Current(); streams != Device::Cuda(queue.gpu)) {
    return Invalid("the stream is on ", streams.ToString(), " and the arrays are on ",
                   Device::Cuda(queue.gpu).ToString());
  }
  return scope;
}

absl::StatusOr<Scratch> MemoryPool::Allocate(const Queue& queue, int64_t bytes) {
  cudaMemPool_t pool = pools_[queue.gpu];
  if (pool == nullptr) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, queue.gpu};
    cudaMemPool_t fresh = nullptr;
    RETURN_IF_ERROR(gpu::Check(cudaMemPoolCreate(&fresh, &properties), "cudaMemPoolCreate"));
    uint64_t kept_bytes = kept_bytes_;
    cudaMemPoolSetAttribute(fresh, cudaMemPoolAttrReleaseThreshold, &kept_bytes);
    // Of threads that race here, the first keeps its pool.
    if (!pools_[queue.gpu].compare_exchange_strong(pool, fresh)) cudaMemPoolDestroy(fresh);
    pool = pools_[queue.gpu];
  }
  void* data = nullptr;
  if (const cudaError_t result = cudaMallocFromPoolAsync(&data, bytes, pool, queue.stream)) {
    return gpu::Check(result, absl::StrCat("taking ", bytes, " bytes of ", purpose_));
  }
  return Scratch(static_cast<std::byte*>(data), {queue.stream});
}

absl::StatusOr<Scratch> AllocateScratch(const Queue& queue, int64_t bytes) {
  static constinit MemoryPool pool("scratch memory", 32 << 20);
  return pool.Allocate(queue, bytes);
}

// NOLINTBEGIN(misc-no-recursion): a step through scratch memory is aligned on that side.
absl::Status Enqueue(const Queue& queue, const Problem& problem, const Tuning& tuning) {
  // A GPU cannot load an unaligned element, but it can move its bytes.
  if (!problem.IsPlain()) {
    if (!problem.IsAligned(&Dim::src)) return EnqueueStaged(queue, problem, false);
    if (!problem.IsAligned(&Dim::dst)) return EnqueueStaged(queue, problem, true);
  }
  const int64_t most = kMaxLaunchBytes / problem.widest();
  if (problem.elements() <= most) {
    Plan plan = MakePlan(problem, {}, tuning);
    return EnqueuePlan(queue, plan);
  }
  Problem sorted = problem;
  sorted.SortForCutting();
  const Pieces pieces(std::move(sorted), most);
  for (int64_t i = 0; i < pieces.size(); ++i) RETURN_IF_ERROR(Enqueue(queue, pieces[i], tuning));
  return absl::OkStatus();
}

absl::Status EnqueueStaged(const Queue& queue, Problem problem, bool convert_first) {
  const int64_t bytes = problem.elements() * ItemSize(convert_first ? problem.to : problem.from);
  ASSIGN_OR_RETURN(const Scratch scratch, AllocateScratch(queue, bytes));
  problem.SortBy(&Dim::dst);
  const Problem::Steps steps = problem.Through(scratch.get(), convert_first);
  RETURN_IF_ERROR(Enqueue(queue, steps.first));
  return Enqueue(queue, steps.second);
}
// NOLINTEND(misc-no-recursion)

absl::Status EnqueueStack(const Queue& queue, const Problem& problem,
                          absl::Span<const int64_t> item_shifts) {
  Plan plan = MakePlan(problem, item_shifts);
  ASSIGN_OR_RETURN(const Scratch shifts, Upload(queue, item_shifts));
  plan.common().item_src = reinterpret_cast<const int64_t*>(shifts.get());
  return EnqueuePlan(queue, plan);
}

absl::Status EnqueueEach(const Queue& queue, absl::Span<const Problem> problems) {
  if (problems.size() == 1) return Enqueue(queue, problems.front());  // which needs no table
  std::vector<BatchRun> runs;
  for (const Problem& problem : problems) {
    const int64_t bytes = problem.elements() * problem.widest();
    if (problem.IsPlain() && problem.IsDense(&Dim::src) && problem.IsDense(&Dim::dst) &&
        (BatchKernel::IsAligned(problem.src, problem.dst) ||
         bytes <= BatchKernel::kMaxUnalignedBytes)) {
      runs.push_back({problem.src, problem.dst, bytes, 0});
    } else {
      RETURN_IF_ERROR(Enqueue(queue, problem));
    }
  }
  if (runs.empty()) return absl::OkStatus();
  const Launch launch = BatchKernel::Plan(runs);
  BatchParams params = {nullptr, static_cast<uint32_t>(runs.size())};
  Scratch table;
  if (runs.size() <= kInlineRuns) {
    std::ranges::copy(runs, params.inline_runs);
  } else {
    ASSIGN_OR_RETURN(table, Upload<BatchRun>(queue, runs));
    params.runs = reinterpret_cast<const BatchRun*>(table.get());
  }
  return StartOn(queue, params, launch);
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
  Scratch table;
  if (!bytes.empty()) {
    ASSIGN_OR_RETURN(table, AllocateScratch(queue, std::ssize(bytes)));
    std::byte* const data = table.get();
    RETURN_IF_ERROR(SendInParcels(queue, bytes, data));
    if (is_long) params.pictures = reinterpret_cast<const Picture*>(data);
    if (on_host.boxes) scene.boxes = reinterpret_cast<const float*>(data + boxes_at);
    if (on_host.sources) scene.sources = reinterpret_cast<const int64_t*>(data + sources_at);
  }

  for (; params.first_result < scene.results; params.first_result += launch.items) {
    launch.items = std::min<int64_t>(scene.results - params.first_result, kMaxStackItems);
    RETURN_IF_ERROR(StartOn(queue, params, launch));
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::kernels
