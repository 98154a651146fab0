#include "kernels/copy.h"

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"
#include "common/util/trace.h"
#include "kernels/cpu/run.h"
#include "kernels/gpu/lane.h"
#include "kernels/gpu/transfer.h"

namespace bufsrv::kernels {
namespace {

absl::StatusOr<Problem> MakeProblem(const Operand& src, const Operand& dst, const Conversion& how) {
  absl::StatusOr<Problem> problem = Problem::Make(src.layout, dst.layout, how);
  if (problem.ok()) {
    problem->src = src.base + src.layout.offset();
    problem->dst = dst.base + dst.layout.offset();
  }
  return problem;
}

// Whether writing an element could change one that is still to be read.
bool Interferes(const Operand& src, const Operand& dst, const Problem& problem) {
  if (!Overlap(src, dst)) return false;
  return problem.src != problem.dst || ItemSize(problem.from) != ItemSize(problem.to) ||
         std::any_of(problem.dims.begin(), problem.dims.end(),
                     [](const Dim& dim) { return dim.size > 1 && dim.src != dim.dst; });
}

absl::Status RunStagedOnCpu(Problem problem) {
  const int64_t bytes = problem.elements() * problem.narrowest();
  const std::unique_ptr<std::byte[]> memory(new (std::nothrow) std::byte[bytes]);
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("overlapping arrays need ", bytes, " bytes of scratch memory"));
  }
  problem.SortBy(&Dim::dst);
  const Problem::Steps steps = problem.Through(memory.get(), problem.Narrows());
  RunOnCpu(steps.first);
  RunOnCpu(steps.second);
  return absl::OkStatus();
}

absl::Status EnqueueAny(const Queue& queue, const Problem& problem, bool staged) {
  return staged ? EnqueueStaged(queue, problem, problem.Narrows()) : Enqueue(queue, problem);
}

absl::Status Run(const Problem& problem, Device from, Device to, bool staged) {
  if (problem.elements() == 0) return absl::OkStatus();
  if (from != to) {
    if (!from.is_gpu()) return HostToGpu(problem, to.index());
    if (!to.is_gpu()) return GpuToHost(problem, from.index());
    return GpuToGpu(problem, from.index(), to.index());
  }
  if (to.is_gpu()) {
    return Lane::Run(to.index(),
                     [&](Lane& lane) { return EnqueueAny(lane.queue(), problem, staged); });
  }
  if (staged) return RunStagedOnCpu(problem);
  RunOnCpu(problem);
  return absl::OkStatus();
}

// Returns the byte offset from sources[0] of each leading source that can share its launch.
std::vector<int64_t> FindAlike(absl::Span<const Operand> sources, const Problem& stack) {
  std::vector<int64_t> shifts;
  const Operand& first = sources.front();
  for (const Operand& source : sources) {
    const int64_t shift = source.base + source.layout.offset() - stack.src;
    if (source.device != first.device || source.layout.dtype() != first.layout.dtype() ||
        source.layout.strides() != first.layout.strides() || shift % ItemSize(stack.from) != 0) {
      break;
    }
    shifts.push_back(shift);
  }
  return shifts;
}

// Queues the copies that stay within the lane's GPU, and does the others now. `lane` is null if the
// destinations are on the host.
absl::Status StartCopies(absl::Span<const Pair> pairs, Lane* lane) {
  // Once this much is planned, the GPU starts on it while the rest is planned.
  constexpr int64_t kHeadStartBytes = int64_t{1} << 30;
  int64_t planned = 0;
  std::vector<Problem> within;  // one device
  within.reserve(pairs.size());
  for (const auto& [src, dst] : pairs) {
    ASSIGN_OR_RETURN(Problem problem, MakeProblem(src, dst, {}));
    if (src.device != dst.device || problem.elements() == 0) {
      RETURN_IF_ERROR(Run(problem, src.device, dst.device, /*staged=*/false));
      continue;
    }
    const bool has_started = planned >= kHeadStartBytes;
    planned += problem.elements() * problem.widest();
    within.push_back(std::move(problem));
    if (lane != nullptr && !has_started && planned >= kHeadStartBytes) {
      RETURN_IF_ERROR(EnqueueEach(lane->queue(), within));
      within.clear();
    }
  }
  if (lane != nullptr) return EnqueueEach(lane->queue(), within);
  RunEachOnCpu(within);
  return absl::OkStatus();
}

// Queues a plain copy between the host and the queue's GPU, or adds it to those that a `launch`
// will make. Returns false, having done neither, unless the host's side is pinned and dense.
absl::StatusOr<bool> TryQueueCrossing(const Queue& queue, Problem problem, bool is_upload,
                                      int64_t least_bytes_for_dma, std::vector<Problem>& launch) {
  void* mapped = nullptr;
  void* const host = is_upload ? const_cast<std::byte*>(problem.src) : problem.dst;
  if (!problem.IsDense(is_upload ? &Dim::src : &Dim::dst) ||
      !gpu::Check(cudaHostGetDevicePointer(&mapped, host, 0), "").ok()) {
    return false;
  }
  const int64_t bytes = problem.elements() * problem.widest();
  if (bytes < least_bytes_for_dma) {
    auto* const on_gpu = static_cast<std::byte*>(mapped);
    is_upload ? problem.src = on_gpu : problem.dst = on_gpu;
    launch.push_back(std::move(problem));
    return true;
  }
  if (!problem.IsDense(is_upload ? &Dim::dst : &Dim::src)) return false;
  RETURN_IF_ERROR(
      gpu::Check(cudaMemcpyAsync(problem.dst, problem.src, bytes, cudaMemcpyDefault, queue.stream),
                 "copying between devices"));
  return true;
}

// Does CopyMany()'s copies, and only queues those that the lane can make. `lane` is null if all the
// arrays are on the host.
absl::Status StartMany(absl::Span<const Pair> pairs, const Lane* lane, bool is_gpu_busy) {
  // On an H200 a DMA takes 4 us to start, in which a kernel moves 200 KiB over the bus. But a DMA
  // leaves the multiprocessors to the program.
  const int64_t least_bytes_for_dma = is_gpu_busy ? 64 << 10 : 1 << 20;
  const Device own = lane != nullptr ? Device::Cuda(lane->queue().gpu) : Device::Cpu();
  std::vector<Problem> on_host;
  std::vector<Problem> launch;
  for (const auto& [src, dst] : pairs) {
    ASSIGN_OR_RETURN(Problem problem, MakeProblem(src, dst, {}));
    if (problem.elements() == 0) continue;
    const bool is_upload = !src.device.is_gpu();
    if (src.device == dst.device && (is_upload || src.device == own)) {
      (is_upload ? on_host : launch).push_back(std::move(problem));
      continue;
    }
    bool is_queued = false;
    if (is_upload ? dst.device == own : src.device == own && !dst.device.is_gpu()) {
      ASSIGN_OR_RETURN(is_queued, TryQueueCrossing(lane->queue(), problem, is_upload,
                                                   least_bytes_for_dma, launch));
    }
    if (!is_queued) RETURN_IF_ERROR(Run(problem, src.device, dst.device, /*staged=*/false));
  }
  if (!launch.empty()) RETURN_IF_ERROR(EnqueueEach(lane->queue(), launch));
  RunEachOnCpu(on_host);
  return absl::OkStatus();
}

}  // namespace

bool Overlap(const Operand& a, const Operand& b) {
  if (a.device != b.device) return false;
  const Layout::Extent first = a.layout.extent();
  const Layout::Extent second = b.layout.extent();
  return a.base + first.end > b.base + second.begin && b.base + second.end > a.base + first.begin;
}

absl::Status CheckCopy(const Layout& src, const Layout& dst, const Conversion& how) {
  return Problem::Make(src, dst, how).status();
}

absl::Status Copy(const Operand& src, const Operand& dst, const Conversion& how) {
  const Trace trace("convert");
  ASSIGN_OR_RETURN(const Problem problem, MakeProblem(src, dst, how));
  return Run(problem, src.device, dst.device, Interferes(src, dst, problem));
}

absl::Status CopyOnStream(const Operand& src, const Operand& dst, const Conversion& how,
                          uintptr_t stream) {
  const Trace trace("queue a conversion");
  ASSIGN_OR_RETURN(const Problem problem, MakeProblem(src, dst, how));
  if (problem.elements() == 0) return absl::OkStatus();
  const Queue queue = {dst.device.index(), gpu::AsStream(stream)};
  ASSIGN_OR_RETURN(const gpu::Scope scope, EnterContextOf(queue));
  return EnqueueAny(queue, problem, Interferes(src, dst, problem));
}

absl::Status Stack(absl::Span<const Operand> sources, const Operand& dst, const Conversion& how) {
  const Trace trace("stack");
  for (size_t first = 0; first < sources.size();) {
    // The first source, broadcast along the stack, gives the layout of all that share its launch.
    const Operand& source = sources[first];
    ASSIGN_OR_RETURN(Problem problem, MakeProblem(source, dst, how));
    const int64_t item_bytes = source.layout.elements() * problem.widest();
    const bool together = source.device == dst.device && dst.device.is_gpu() && item_bytes > 0 &&
                          item_bytes <= kMaxLaunchBytes && problem.IsAligned(&Dim::src);
    const std::vector<int64_t> shifts =
        FindAlike(sources.subspan(first, together ? kMaxStackItems : 1), problem);
    problem.Slice(0, static_cast<int64_t>(first), static_cast<int64_t>(shifts.size()));
    RETURN_IF_ERROR(together ? Lane::Run(dst.device.index(),
                                         [&](Lane& lane) {
                                           return EnqueueStack(lane.queue(), problem, shifts);
                                         })
                             : Run(problem, source.device, dst.device, false));
    first += shifts.size();
  }
  return absl::OkStatus();
}

absl::Status CopyEach(absl::Span<const Pair> pairs, absl::FunctionRef<absl::Status()> meanwhile) {
  const Trace trace("copy a bundle");
  const auto copy_all = [&](Lane* lane) {
    RETURN_IF_ERROR(StartCopies(pairs, lane));
    return meanwhile();
  };
  if (pairs.empty() || !pairs.front().dst.device.is_gpu()) return copy_all(nullptr);
  return Lane::Run(pairs.front().dst.device.index(), [&](Lane& lane) { return copy_all(&lane); });
}

absl::Status CopyMany(absl::Span<const Pair> pairs, bool is_gpu_busy) {
  const Trace trace("copy a batch");
  for (const auto& [src, dst] : pairs) {
    if (const Device gpu = dst.device.is_gpu() ? dst.device : src.device; gpu.is_gpu()) {
      return Lane::Run(gpu.index(),
                       [&](Lane& lane) { return StartMany(pairs, &lane, is_gpu_busy); });
    }
  }
  return StartMany(pairs, nullptr, is_gpu_busy);
}

absl::Status Zero(std::byte* data, int64_t bytes, Device device) {
  if (!device.is_gpu()) {
    std::fill_n(data, bytes, std::byte{0});
    return absl::OkStatus();
  }
  return Lane::Run(device.index(), [&](Lane& lane) {
    return gpu::Check(cudaMemsetAsync(data, 0, bytes, lane.queue().stream), "cudaMemsetAsync");
  });
}

}  // namespace bufsrv::kernels
