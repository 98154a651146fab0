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

// The size of a piece that needs no stage. It bounds the scratch memory.
constexpr int64_t kLargePieceBytes = 32 << 20;
// Below this size, one thread fills the stage before helpers would wake.
constexpr int64_t kLeastBytesForHelpers = 1 << 20;

// Data crosses between devices *packed*: dense, and in the narrower type. The first step packs, and
// the second unpacks. Returns whether a step can be skipped, since its array is already packed.
bool CanSkip(const Problem& step, Side array) { return step.IsPlain() && step.IsDense(array); }

absl::Status EnqueueMemcpy(const Queue& queue, std::byte* dst, const std::byte* src,
                           int64_t bytes) {
  return gpu::Check(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, queue.stream),
                    "copying between devices");
}

// Queues the copy of packed data from `source` to the queue's GPU, and the second step there.
absl::Status CopyIn(const Queue& queue, Problem second, Device source = Device::Cpu()) {
  const int64_t bytes = second.elements() * ItemSize(second.from);
  const auto copy_to = [&](std::byte* target) {
    if (!source.is_gpu()) return EnqueueMemcpy(queue, target, second.src, bytes);
    // Peer access covers neither scratch nor VMM memory, and only this call does without it. Do not
    // open the scratch pool to peers: CUDA.jl reports that this call then loses data on driver 590.
    return gpu::Check(
        cudaMemcpyPeerAsync(target, queue.gpu, second.src, source.index(), bytes, queue.stream),
        "copying between GPUs");
  };
  if (CanSkip(second, &Dim::dst)) return copy_to(second.dst);
  ASSIGN_OR_RETURN(const Scratch scratch, AllocateScratch(queue, bytes));
  RETURN_IF_ERROR(copy_to(scratch.get()));
  second.src = scratch.get();
  return Enqueue(queue, second);
}

// Queues the first step on the GPU, and the copy of its packed result to the host.
absl::Status CopyOut(const Queue& queue, Problem first) {
  const int64_t bytes = first.elements() * ItemSize(first.to);
  if (CanSkip(first, &Dim::src)) return EnqueueMemcpy(queue, first.dst, first.src, bytes);
  ASSIGN_OR_RETURN(const Scratch scratch, AllocateScratch(queue, bytes));
  std::byte* const packed = std::exchange(first.dst, scratch.get());
  RETURN_IF_ERROR(Enqueue(queue, first));
  return EnqueueMemcpy(queue, packed, scratch.get(), bytes);
}

absl::Status Record(const Lane& lane, const Lane::Stage& stage) {
  return gpu::Check(cudaEventRecord(stage.copied, lane.queue().stream), "cudaEventRecord");
}

absl::Status Await(const Lane::Stage& stage) {
  return gpu::Check(cudaEventSynchronize(stage.copied), "copying between devices");
}

// Runs `worker` on several threads, each with its own lane. The driver alone would copy pageable
// memory through one staging buffer on one thread.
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

// Cuts the problem into pieces of one stage each, in the host array's order.
Pieces StagePieces(Problem problem, Side host) {
  problem.SortBy(host);
  const int64_t elements = Lane::kStageBytes / problem.narrowest();
  return {std::move(problem), elements};
}

// Transfers without a stage if the host array is pinned and packed. Otherwise returns nothing.
std::optional<absl::Status> TransferUnstaged(Problem problem, Side host, int gpu,
                                             bool convert_first) {
  const bool upward = host == &Dim::src;
  problem.SortBy(host);
  const auto steps_of = [&](const Problem& piece) {
    return piece.Through(const_cast<std::byte*>(upward ? piece.src : piece.dst), convert_first);
  };
  const Problem::Steps steps = steps_of(problem);
  const std::byte* const packed = steps.second.src;
  if (!CanSkip(upward ? steps.first : steps.second, host) || !gpu::IsPinned(packed) ||
      !gpu::IsPinned(packed + problem.elements() * problem.narrowest() - 1)) {
    return std::nullopt;
  }
  const Pieces pieces(problem, kLargePieceBytes / problem.narrowest());
  return Lane::Run(gpu, [&](Lane& lane) {
    for (int64_t i = 0; i < pieces.size(); ++i) {
      const Problem::Steps piece = steps_of(pieces[i]);
      RETURN_IF_ERROR(upward ? CopyIn(lane.queue(), piece.second)
                             : CopyOut(lane.queue(), piece.first));
    }
    return absl::OkStatus();
  });
}

// Uploads an array too small to repay starting Pipeline()'s threads, and too large for one core.
// Helpers fill one large stage. Only this thread calls the driver, whose lock would block the rest.
absl::Status UploadWithHelpers(Problem problem, int gpu, bool convert_first) {
  problem.SortBy(&Dim::src);
  const int64_t bytes = problem.elements() * problem.narrowest();
  return Lane::RunWithLargeStage(gpu, bytes, [&](Lane& lane, std::byte* pinned) -> absl::Status {
    Problem::Steps steps = problem.Through(pinned, convert_first);
    Scratch scratch;
    if (!CanSkip(steps.second, &Dim::dst)) {
      ASSIGN_OR_RETURN(scratch, AllocateScratch(lane.queue(), bytes));
      steps.second.src = scratch.get();
    }
    std::byte* const target = scratch ? scratch.get() : steps.second.dst;
    RETURN_IF_ERROR(FillAndSend(steps.first, [&](int64_t begin, int64_t end) {
      return EnqueueMemcpy(lane.queue(), target + begin, pinned + begin, end - begin);
    }));
    return scratch ? Enqueue(lane.queue(), steps.second) : absl::OkStatus();
  });
}

}  // namespace

absl::Status HostToGpu(Problem problem, int gpu) {
  const bool convert_first = problem.Narrows();
  if (auto done = TransferUnstaged(problem, &Dim::src, gpu, convert_first)) return *std::move(done);
  if (const int64_t bytes = problem.elements() * problem.narrowest();
      bytes >= kLeastBytesForHelpers && bytes <= Lane::kLargeStageBytes) {
    return UploadWithHelpers(std::move(problem), gpu, convert_first);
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
      RETURN_IF_ERROR(CopyIn(lane.queue(), problem));
      RETURN_IF_ERROR(Record(lane, stages[0]));
    }
    return absl::OkStatus();
  };
  return Pipeline(count, gpu, most_threads, upload);
}

absl::Status GpuToHost(Problem problem, int gpu) {
  const bool convert_first = ItemSize(problem.to) <= ItemSize(problem.from);
  if (auto done = TransferUnstaged(problem, &Dim::dst, gpu, convert_first)) return *std::move(done);
  const Pieces pieces = StagePieces(std::move(problem), &Dim::dst);
  return Pipeline(
      pieces.size(), gpu, Tasks::kUsualThreads, [&](Lane& lane, Lane::Stages stages, Tasks& tasks) {
        std::optional<Problem> in_flight;  // its bytes are on their way to stages[1]
        do {
          std::optional<Problem> next;
          if (const auto task = tasks.Take()) {
            Problem::Steps steps = pieces[*task].Through(stages[0].pinned, convert_first);
            RETURN_IF_ERROR(CopyOut(lane.queue(), steps.first));
            RETURN_IF_ERROR(Record(lane, stages[0]));
            next = std::move(steps.second);
          }
          if (in_flight) {
            RETURN_IF_ERROR(Await(stages[1]));
            RunOnThisThread(*in_flight);
          }
          in_flight = std::move(next);
          std::swap(stages[0], stages[1]);
        } while (in_flight);
        return absl::OkStatus();
      });
}

absl::Status GpuToGpu(Problem problem, int from_gpu, int to_gpu) {
  gpu::EnablePeerAccess(from_gpu, to_gpu);
  const bool convert_first = problem.Narrows();
  const int64_t packed_size = problem.narrowest();
  problem.SortBy(&Dim::dst);
  const Pieces pieces(std::move(problem), kLargePieceBytes / packed_size);
  for (int64_t i = 0; i < pieces.size(); ++i) {
    const Problem piece = pieces[i];
    RETURN_IF_ERROR(Lane::Run(from_gpu, [&](Lane& source) -> absl::Status {
      const auto copy_in = [&](const Problem& second) {
        return Lane::Run(to_gpu, [&](Lane& target) {
          return CopyIn(target.queue(), second, Device::Cuda(from_gpu));
        });
      };
      // A source that is already packed is copied from where it is.
      Problem::Steps steps = piece.Through(nullptr, convert_first);
      steps.second.src = piece.src;
      if (CanSkip(steps.first, &Dim::src)) return copy_in(steps.second);

      ASSIGN_OR_RETURN(const Scratch packed,
                       AllocateScratch(source.queue(), piece.elements() * packed_size));
      steps.second.src = steps.first.dst = packed.get();
      RETURN_IF_ERROR(Enqueue(source.queue(), steps.first));
      RETURN_IF_ERROR(gpu::Check(cudaStreamSynchronize(source.queue().stream), "packing"));
      return copy_in(steps.second);
    }));
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::kernels
