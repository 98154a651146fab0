// Runs conversions within one GPU. Everything here needs that GPU's context to be current.
#ifndef BUFSRV_KERNELS_GPU_RUN_H_
#define BUFSRV_KERNELS_GPU_RUN_H_

#include <cuda_runtime_api.h>

#include "absl/status/statusor.h"
#include "common/memory/cuda_streams.h"
#include "kernels/gpu/plan.h"

namespace bufsrv::kernels {

struct Queue {
  int gpu;
  cudaStream_t stream;
};

// Makes the context of a caller's stream current. InvalidArgument if that is not on the queue's
// GPU.
absl::StatusOr<gpu::Scope> EnterContextOf(const Queue& queue);

// Device memory for work on one stream. It is given back once the work queued so far has ended.
class Scratch {
 public:
  static absl::StatusOr<Scratch> Allocate(const Queue& queue, int64_t bytes);
  Scratch(Scratch&& other) noexcept;
  Scratch& operator=(Scratch&&) = delete;
  ~Scratch();

  std::byte* data() const { return data_; }

 private:
  Scratch(std::byte* data, cudaStream_t stream) : data_(data), stream_(stream) {}

  std::byte* data_;
  cudaStream_t stream_;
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

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RUN_H_
