// Runs conversions within one GPU. Everything here needs that GPU's context to be current.
#ifndef BUFSRV_KERNELS_GPU_RUN_H_
#define BUFSRV_KERNELS_GPU_RUN_H_

#include <cuda_runtime_api.h>

#include "absl/status/statusor.h"
#include "kernels/gpu/plan.h"

namespace bufsrv::kernels {

struct Queue {
  int gpu;
  cudaStream_t stream;
};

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

// The two sides must not overlap, unless each element is converted where it lies.
absl::Status Enqueue(const Queue& queue, const Problem& problem, const Tuning& tuning = {});

// Does the work in two steps through a Scratch: all of the source is read before anything is
// written.
absl::Status EnqueueStaged(const Queue& queue, Problem problem, bool convert_first);

// One launch for a stack; see MakePlan. Every item is aligned, and fits in a launch.
inline constexpr size_t kMaxStackItems = 32768;
absl::Status EnqueueStack(const Queue& queue, const Problem& problem,
                          absl::Span<const int64_t> item_shifts);

// One launch for all the problems that only move a run of bytes, and one for each of the rest. None
// is empty.
absl::Status EnqueueEach(const Queue& queue, absl::Span<const Problem> problems);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_RUN_H_
