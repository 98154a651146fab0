// Marks the GPU work that this process has queued, and tells when it has ended. No stream ever
// waits for another process: the CPU watches the mark, and then tells the daemon.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_FENCE_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_FENCE_H_

#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "bufsrv/device.h"
#include "client/cpp/runtime/process.h"

struct CUevent_st;

namespace bufsrv::internal {

class Fence {
 public:
  Fence() = default;  // has ended

  // Marks `stream`, where a default stream is that of `device`; or with no stream, every context
  // that is in use. InvalidArgument during a graph capture.
  //
  // In a context that is not a primary one, it waits instead, since that context may be destroyed
  // at any time, and our mark with it.
  static absl::StatusOr<Fence> Mark(Device device, Stream stream);

  // As of the last look, which Mark() takes too.
  bool pending() const { return !events_.empty(); }
  // An error means that a context has failed, and so that its work will never run.
  absl::StatusOr<bool> HasEnded();
  absl::Status Wait(const Interruption& interruption);

  // A GPU that has work yet to end. It is pending.
  int gpu() const { return events_.back().get_deleter().gpu; }

  // Makes later work on `stream` follow the marked work, without waiting for it here.
  absl::Status Precede(Device device, uintptr_t stream) const;

 private:
  struct ReturnToPool {
    void operator()(CUevent_st* event) const;
    int gpu;
  };
  using Event = std::unique_ptr<CUevent_st, ReturnToPool>;

  static absl::StatusOr<Event> TakeEvent(int gpu);
  absl::Status MarkEverything();
  absl::Status MarkStream(int gpu, uintptr_t handle);
  absl::Status KeepIfPending(Event event);

  absl::InlinedVector<Event, 1> events_;
};

// Marks and waits.
absl::Status AwaitWork(Device device, Stream stream, const Interruption& interruption = {});

// A guess, for our own threads, where marking a whole context could break the program's graph
// capture. It sees the default stream and the streams that block with it.
bool LooksIdle(int gpu);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_FENCE_H_
