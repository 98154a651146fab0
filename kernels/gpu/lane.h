// The streams and pinned memory that blocking conversions use.
#ifndef BUFSRV_KERNELS_GPU_LANE_H_
#define BUFSRV_KERNELS_GPU_LANE_H_

#include <array>

#include "absl/functional/function_ref.h"
#include "kernels/gpu/run.h"

namespace bufsrv::kernels {

// A non-blocking CUDA stream of the library's own, with pinned staging memory. One thread uses a
// lane at a time. Lanes are pooled, and never destroyed.
class Lane {
 public:
  // Lends a lane to `work`, with the GPU's context current, then waits for what it queued.
  static absl::Status Run(int gpu, absl::FunctionRef<absl::Status(Lane&)> work);

  // A stage is pinned memory that a transfer passes through. A lane has two, so that one is filled
  // while the other crosses the bus.
  static constexpr int64_t kStageBytes = 2 << 20;
  struct Stage {
    std::byte* pinned = nullptr;
    cudaEvent_t copied = nullptr;
  };
  using Stages = std::array<Stage, 2>;

  const Queue& queue() const { return queue_; }
  // Returns the lane's two stages, which the first call allocates.
  absl::StatusOr<Stages> stages();

  // As Run(), but also lends one large stage of `bytes`, at most kLargeStageBytes. Large stages
  // have a pool of their own, since few lanes need one.
  static constexpr int64_t kLargeStageBytes = 16 << 20;
  static absl::Status RunWithLargeStage(
      int gpu, int64_t bytes, absl::FunctionRef<absl::Status(Lane&, std::byte* pinned)> work);

 private:
  explicit Lane(Queue queue) : queue_(queue) {}

  const Queue queue_;
  Stages stages_;
};

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_GPU_LANE_H_
