// Runs conversions and resizes within one GPU, whose context must be current.
#ifndef BUFSRV_KERNELS_GPU_RUN_H_
#define BUFSRV_KERNELS_GPU_RUN_H_

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "common/memory/cuda_driver.h"
#include "common/memory/cuda_streams.h"
#include "kernels/gpu/plan.h"
#include "kernels/plan/resize_job.h"

namespace bufsrv::kernels {

struct Queue {
  int gpu;
  cudaStream_t stream;
};

// Makes the context of a caller's stream current. InvalidArgument if that is not on the queue's
// GPU.
absl::StatusOr<gpu::Scope> EnterContextOf(const Queue& queue);

struct FreeOnStream {
  void operator()(std::byte* data) const { cudaFreeAsync(data, stream); }

  cudaStream_t stream;
};
// Device memory for work on one stream. It is given back once the work queued so far has ended.
using Scratch = std::unique_ptr<std::byte, FreeOnStream>;
absl::StatusOr<Scratch> AllocateScratch(const Queue& queue, int64_t bytes);

// A CUDA memory pool on each GPU, since the default one's settings are the program's. It keeps up
// to `kept_bytes` for reuse, and is never destroyed. Thread-safe.
class MemoryPool {
 public:
  // `purpose` is for messages.
  constexpr MemoryPool(const char* purpose, uint64_t kept_bytes)
      : purpose_(purpose), kept_bytes_(kept_bytes) {}

  absl::StatusOr<Scratch> Allocate(const Queue& queue, int64_t bytes);

 private:
  const char* const purpose_;
  const uint64_t kept_bytes_;
  std::array<std::atomic<cudaMemPool_t>, gpu::kMaxGpus> pools_ = {};
};

// Queues the conversion, and does not wait for it. The source and the destination must not overlap,
// unless each element is converted in place.
absl::Status Enqueue(const Queue& queue, const Problem& problem, const Tuning& tuning = {});

// Does the work in two steps through a Scratch: all of the source is read before anything is
// written.
absl::Status EnqueueStaged(const Queue& queue, Problem problem, bool convert_first);

inline constexpr size_t kMaxStackItems = 32768;
// Queues one launch for a stack of up to kMaxStackItems; see MakePlan() for `item_shifts`. Every
// item must be aligned, and fit in one launch.
absl::Status EnqueueStack(const Queue& queue, const Problem& problem,
                          absl::Span<const int64_t> item_shifts);

// Queues one launch for all the problems that only move a run of bytes, and one for each of the
// rest. No problem may be empty.
absl::Status EnqueueEach(const Queue& queue, absl::Span<const Problem> problems);

// Which of a job's arrays are in host memory.
struct OnHost {
  bool boxes = false;
  bool sources = false;
};

// Queues the resize, and does not wait for it. The job must suit PlanResize(), and not be empty.
// Arrays on the host have been read when this returns, even during a graph capture.
absl::Status EnqueueResize(const Queue& queue, const ResizeJob& job, OnHost on_host);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RUN_H_
