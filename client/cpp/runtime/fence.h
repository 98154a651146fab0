// Marks the GPU work that this process has queued, and tells when it has ended. No stream ever
// waits for another process: the CPU watches the mark, and then tells the daemon.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_FENCE_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_FENCE_H_

#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "bufsrv/device.h"
#include "client/cpp/runtime/context_sync.h"
#include "client/cpp/runtime/wait.h"

struct CUctx_st;
struct CUevent_st;

namespace bufsrv::internal {

// How to poll for the end of GPU work.
inline constexpr Backoff kGpuBackoff = {.spin = std::chrono::milliseconds(1),
                                        .longest = std::chrono::milliseconds(1)};

// A mark in queued GPU work. Its const methods are thread-safe.
class Fence {
 public:
  Fence() = default;  // has ended

  // Marks `stream`; or with no stream, every context that is in use. A default stream is marked on
  // `device`, and on the GPU in its tag or else the current one. InvalidArgument during a graph
  // capture.
  //
  // In a context that is not a primary one, it waits instead, since that context may be destroyed
  // at any time, and our mark with it. A context that has failed does not fail this call: see
  // failure().
  static absl::StatusOr<Fence> Mark(Device device, Stream stream);

  // Whether the work was still running when it was marked.
  bool pending() const { return !events_.empty() || !syncs_.empty(); }
  // Not OK if a context had failed by then. Another GPU's work may be pending all the same.
  const absl::Status& failure() const { return failure_; }
  // Asks the driver. False until no GPU can be running the work, and also if the driver cannot
  // tell. Then it is true, or Unavailable if a context has failed.
  absl::StatusOr<bool> HasEnded() const;
  // Waits until the work has ended well. It fails at the first error, while some may still run.
  absl::Status Wait(const Interruption& interruption) const;

  // Whether the fence is pending, and a stream can wait for it. That is not so of a ContextSync.
  bool is_on_streams() const { return !events_.empty() && syncs_.empty(); }
  // These need is_on_streams(). The first gives one of the GPUs that had work.
  int gpu() const { return events_.back().get_deleter().gpu; }
  bool is_on_one_gpu() const { return events_.size() == 1; }

  // Makes later work on `stream` follow the marked work. It waits here only for a ContextSync.
  absl::Status Precede(Device device, uintptr_t stream) const;

 private:
  struct ReturnToPool {
    void operator()(CUevent_st* event) const;
    int gpu;
  };
  using Event = std::unique_ptr<CUevent_st, ReturnToPool>;

  static absl::StatusOr<Event> TakeEvent(int gpu);
  absl::Status MarkEverything();
  absl::Status MarkContext(int gpu, CUctx_st* context);
  absl::Status MarkNamed(Device device, uintptr_t handle);
  absl::Status MarkStream(int gpu, uintptr_t handle);
  absl::Status MarkWithTooOldDriver();
  absl::Status KeepIfPending(ContextSync sync);
  absl::Status KeepIfPending(Event event);
  // Keeps a context's failure, and returns any other.
  absl::Status UnlessContextFailed(const absl::Status& status);
  static absl::StatusOr<bool> Query(const Event& event);

  absl::InlinedVector<Event, 1> events_;
  absl::InlinedVector<ContextSync, 1> syncs_;
  absl::Status failure_;
};

// Marks and waits.
absl::Status AwaitWork(Device device, Stream stream, const Interruption& interruption = {});

// Programs name their streams because they keep long kernels running, or capture graphs. So the
// library counts the calls that have named one.
void NoteStream(Stream stream);
uint64_t StreamsNamed();

// Guesses whether the GPU has no work of this process's. It sees only the default stream and the
// streams that block with it, since asking about a whole context could break a graph capture.
bool LooksIdle(int gpu);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_FENCE_H_
