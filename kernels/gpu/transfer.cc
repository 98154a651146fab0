#include "kernels/gpu/transfer.h"

#include <optional>

#include "common/memory/cuda_driver.h"
#include "common/memory/peers.h"
#include "common/util/status.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/run.h"
#include "kernels/gpu/lane.h"

namespace bufsrv::kernels {
namespace {

// Where no pinned stage sets the size. It bounds the scratch memory.
constexpr int64_t kLargePieceBytes = 32 << 20;
// One thread stages less than this before helpers would have woken.
constexpr int64_t kSmallestFrameBytes = 1 << 20;

// A step between an array and the wire is not needed if the array already looks like the wire.
bool IsNeedless(const Problem& step, Side array) { return step.IsPlain() && step.IsDense(array); }

absl::Status Cross(const Queue& queue, std::byte* dst, const std::byte* src, int64_t bytes) {
  return gpu::Check(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, queue.stream),
                    "copying between devices");
}

// Brings the wire's bytes from `source` to the GPU, and does the second step there.
absl::Status Land(const Queue& queue, Problem second, Device source = Device::Cpu()) {
  const int64_t bytes = second.elements() * ItemSize(second.from);
  const auto bring = [&](std::byte* landing) {
    if (!source.is_gpu()) return Cross(queue, landing, second.src, bytes);
    // Peer access covers neither scratch nor VMM memory, and only this call does without it. Do not
    // open the scratch pool to peers: CUDA.jl reports that this call then loses data on driver 590.
    return gpu::Check(
        cudaMemcpyPeerAsync(landing, queue.gpu, second.src, source.index(), bytes, queue.stream),
        "copying between GPUs");
  };
  if (IsNeedless(second, &Dim::dst)) return bring(second.dst);
  ASSIGN_OR_RETURN(const Scratch scratch, Scratch::Allocate(queue, bytes));
  RETURN_IF_ERROR(bring(scratch.data()));
  second.src = scratch.data();
  return Enqueue(queue, second);
}

// Does the first step on the GPU and sends the wire's bytes off it.
absl::Status Leave(const Queue& queue, Problem first) {
  const int64_t bytes = first.elements() * ItemSize(first.to);
  if (IsNeedless(first, &Dim::src)) return Cross(queue, first.dst, first.src, bytes);
  ASSIGN_OR_RETURN(const Scratch scratch, Scratch::Allocate(queue, bytes));
  std::byte* const wire = std::exchange(first.dst, scratch.data());
  RETURN_IF_ERROR(Enqueue(queue, first));
  return Cross(queue, wire, scratch.data(), bytes);
}

absl::Status Record(const Lane& lane, const Lane::Stage& stage) {
  return gpu::Check(cudaEventRecord(stage.crossed, lane.queue().stream), "cudaEventRecord");
}

absl::Status Await(const Lane::Stage& stage) {
  return gpu::Check(cudaEventSynchronize(stage.crossed), "copying between devices");
}

// The driver copies pageable memory through one staging buffer on one thread. Here each of several
// threads takes tasks, and has a lane of its own.
template <typename Worker>
absl::Status Pipeline(int64_t count, int gpu, int most_threads, Worker worker) {
  Tasks tasks(count, most_threads);
  return tasks.Run([&] {
    return Lane::Run(gpu, [&](Lane& lane) -> absl::Status {
      ASSIGN_OR_RETURN(const Lane::Stages stages, lane.stages());
      return worker(lane, stages, tasks);
    });
  });
}

// Each fills a stage. They come in the host array's order.
Pieces StagePieces(Problem problem, Side host) {
  problem.SortBy(host);
  const int64_t elements = Lane::kStageBytes / problem.narrowest();
  return {std::move(problem), elements};
}

// If the host's side is pinned and already looks like the wire, nothing is staged. Returns nothing
// otherwise.
std::optional<absl::Status> CrossDirectly(Problem problem, Side host, int gpu, bool convert_first) {
  const bool upward = host == &Dim::src;
  problem.SortBy(host);
  const auto steps_of = [&](const Problem& piece) {
    return piece.Through(const_cast<std::byte*>(upward ? piece.src : piece.dst), convert_first);
  };
  const Problem::Steps steps = steps_of(problem);
  const std::byte* const wire = steps.second.src;
  if (!IsNeedless(upward ? steps.first : steps.second, host) || !gpu::IsPinned(wire) ||
      !gpu::IsPinned(wire + problem.elements() * problem.narrowest() - 1)) {
    return std::nullopt;
  }
  const Pieces pieces(problem, kLargePieceBytes / problem.narrowest());
  return Lane::Run(gpu, [&](Lane& lane) {
    for (int64_t i = 0; i < pieces.size(); ++i) {
      const Problem::Steps piece = steps_of(pieces[i]);
      RETURN_IF_ERROR(upward ? Land(lane.queue(), piece.second) : Leave(lane.queue(), piece.first));
    }
    return absl::OkStatus();
  });
}

// Uploads a frame: too little for the Pipeline()'s threads to pay for their start, and too much for
// one core. Helpers fill one stage with small pieces. Only this thread calls the driver, whose lock
// would put the others to sleep.
absl::Status UploadFrame(Problem problem, int gpu, bool convert_first) {
  problem.SortBy(&Dim::src);
  const int64_t bytes = problem.elements() * problem.narrowest();
  return Lane::RunWithFrameStage(gpu, bytes, [&](Lane& lane, std::byte* pinned) -> absl::Status {
    Problem::Steps steps = problem.Through(pinned, convert_first);
    std::optional<Scratch> scratch;
    if (!IsNeedless(steps.second, &Dim::dst)) {
      ASSIGN_OR_RETURN(Scratch allocated, Scratch::Allocate(lane.queue(), bytes));
      steps.second.src = scratch.emplace(std::move(allocated)).data();
    }
    std::byte* const landing = scratch ? scratch->data() : steps.second.dst;
    RETURN_IF_ERROR(FillAndSend(steps.first, [&](int64_t begin, int64_t end) {
      return Cross(lane.queue(), landing + begin, pinned + begin, end - begin);
    }));
    return scratch ? Enqueue(lane.queue(), steps.second) : absl::OkStatus();
  });
}

}  // namespace

absl::Status HostToGpu(Problem problem, int gpu) {
  const bool convert_first = problem.Narrows();
  if (auto done = CrossDirectly(problem, &Dim::src, gpu, convert_first)) return *std::move(done);
  if (const int64_t bytes = problem.elements() * problem.narrowest();
      bytes >= kSmallestFrameBytes && bytes <= Lane::kFrameStageBytes) {
    return UploadFrame(std::move(problem), gpu, convert_first);
  }
  const Pieces pieces = StagePieces(std::move(problem), &Dim::src);
  return StagesToGpu(pieces.size(), gpu, Tasks::kUsualThreads,
                     [&](int64_t index, std::byte* pinned) {
                       Problem::Steps steps = pieces[index].Through(pinned, convert_first);
                       RunOnThisThread(steps.first);
                       return absl::StatusOr<Problem>(std::move(steps.second));
                     });
}

absl::Status StagesToGpu(int64_t count, int gpu, int most_threads,
                         absl::FunctionRef<absl::StatusOr<Problem>(int64_t, std::byte*)> stage) {
  const auto upload = [&](Lane& lane, Lane::Stages stages, Tasks& tasks) -> absl::Status {
    while (const auto task = tasks.Take()) {
      std::swap(stages[0], stages[1]);
      RETURN_IF_ERROR(Await(stages[0]));
      ASSIGN_OR_RETURN(const Problem problem, stage(*task, stages[0].pinned));
      RETURN_IF_ERROR(Land(lane.queue(), problem));
      RETURN_IF_ERROR(Record(lane, stages[0]));
    }
    return absl::OkStatus();
  };
  return Pipeline(count, gpu, most_threads, upload);
}

absl::Status GpuToHost(Problem problem, int gpu) {
  const bool convert_first = ItemSize(problem.to) <= ItemSize(problem.from);
  if (auto done = CrossDirectly(problem, &Dim::dst, gpu, convert_first)) return *std::move(done);
  const Pieces pieces = StagePieces(std::move(problem), &Dim::dst);
  return Pipeline(
      pieces.size(), gpu, Tasks::kUsualThreads, [&](Lane& lane, Lane::Stages stages, Tasks& tasks) {
        std::optional<Problem> crossing;  // its bytes are on their way to stages[1]
        do {
          std::optional<Problem> next;
          if (const auto task = tasks.Take()) {
            Problem::Steps steps = pieces[*task].Through(stages[0].pinned, convert_first);
            RETURN_IF_ERROR(Leave(lane.queue(), steps.first));
            RETURN_IF_ERROR(Record(lane, stages[0]));
            next = std::move(steps.second);
          }
          if (crossing) {
            RETURN_IF_ERROR(Await(stages[1]));
            RunOnThisThread(*crossing);
          }
          crossing = std::move(next);
          std::swap(stages[0], stages[1]);
        } while (crossing);
        return absl::OkStatus();
      });
}

absl::Status GpuToGpu(Problem problem, int from_gpu, int to_gpu) {
  gpu::EnablePeerAccess(from_gpu, to_gpu);
  const bool convert_first = problem.Narrows();
  const int64_t wire_size = problem.narrowest();
  problem.SortBy(&Dim::dst);
  const Pieces pieces(std::move(problem), kLargePieceBytes / wire_size);
  for (int64_t i = 0; i < pieces.size(); ++i) {
    const Problem piece = pieces[i];
    RETURN_IF_ERROR(Lane::Run(from_gpu, [&](Lane& source) -> absl::Status {
      const auto land = [&](const Problem& second) {
        return Lane::Run(to_gpu, [&](Lane& target) {
          return Land(target.queue(), second, Device::Cuda(from_gpu));
        });
      };
      // If the source already looks like the wire, the other GPU takes it from where it lies.
      Problem::Steps steps = piece.Through(nullptr, convert_first);
      steps.second.src = piece.src;
      if (IsNeedless(steps.first, &Dim::src)) return land(steps.second);

      ASSIGN_OR_RETURN(const Scratch wire,
                       Scratch::Allocate(source.queue(), piece.elements() * wire_size));
      steps.second.src = steps.first.dst = wire.data();
      RETURN_IF_ERROR(Enqueue(source.queue(), steps.first));
      RETURN_IF_ERROR(gpu::Check(cudaStreamSynchronize(source.queue().stream), "packing"));
      return land(steps.second);
    }));
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::kernels
