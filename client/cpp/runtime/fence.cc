#include "client/cpp/runtime/fence.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <vector>

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_streams.h"
#include "common/util/mutex.h"
#include "common/util/status.h"
#include "common/util/trace.h"

namespace bufsrv::internal {
namespace {

std::atomic<uint64_t> streams_named = 0;

struct EventPool {
  Mutex mutex;
  std::map<int, std::vector<cudaEvent_t>> spare ABSL_GUARDED_BY(mutex);
};

EventPool& event_pool() { return OnePerProcess<EventPool>(); }

// The GPU whose primary context is current, or -1 if some other context is.
int CurrentPrimary() {
  CUcontext current = nullptr;
  gpu::driver().ctx_get_current(&current);
  const int index = Device::Current().index();
  return gpu::HasPrimaryContext(index) && gpu::PrimaryContext(index).value_or(nullptr) == current
             ? index
             : -1;
}

bool IsCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t result = cudaStreamIsCapturing(stream, &status);
  if (gpu::Check(result, "").ok()) return status != cudaStreamCaptureStatusNone;
  return result == cudaErrorStreamCaptureImplicit;
}

// The event's context is current.
absl::StatusOr<bool> IsReached(cudaEvent_t event) {
  const cudaError_t result = cudaEventQuery(event);
  if (result == cudaErrorNotReady) return false;
  RETURN_IF_ERROR(gpu::Check(result, "this process's GPU work has failed"));
  return true;
}

absl::Status DuringCapture() {
  return Invalid("this call waits for the GPU, which cannot be done during a CUDA graph capture");
}

int GpuFor(Device device) { return device.is_gpu() ? device.index() : Device::Current().index(); }

}  // namespace

void Fence::ReturnToPool::operator()(CUevent_st* event) const {
  EventPool& pool = event_pool();
  MutexLock lock(&pool.mutex);
  pool.spare[gpu].push_back(event);
}

absl::StatusOr<Fence::Event> Fence::TakeEvent(int gpu) {
  cudaEvent_t event = nullptr;
  {
    EventPool& pool = event_pool();
    MutexLock lock(&pool.mutex);
    if (std::vector<cudaEvent_t>& spare = pool.spare[gpu]; !spare.empty()) {
      event = spare.back();
      spare.pop_back();
    }
  }
  if (event == nullptr) {
    RETURN_IF_ERROR(
        gpu::Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event"));
    GuardExit();
  }
  return Event(event, {gpu});
}

absl::StatusOr<Fence> Fence::Mark(Device device, Stream stream) {
  Fence fence;
  NoteStream(stream);
  absl::Status status;
  if (!gpu::Active()) {
    status = fence.MarkWithTooOldDriver();
  } else if (gpu::Count() > 0) {
    status = stream ? fence.MarkNamed(device, *stream) : fence.MarkEverything();
  }
  RETURN_IF_ERROR(fence.UnlessContextFailed(status));
  return fence;
}

// Waits for each context. Our CUDA runtime cannot start on such a driver, so no event can mark the
// work, and the contexts need not be primary ones. But that work may use a buffer in host memory.
absl::Status Fence::MarkWithTooOldDriver() {
  for (CUcontext context : gpu::ContextsOfTooOldDriver()) {
    if (hooks().capturing()) return DuringCapture();
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(context));
    RETURN_IF_ERROR(
        UnlessContextFailed(gpu::Check(gpu::driver().ctx_synchronize(), "waiting for the GPU")));
  }
  return absl::OkStatus();
}

absl::Status Fence::UnlessContextFailed(const absl::Status& status) {
  if (status.ok() || !gpu::IsContextFailure(status)) return status;
  failure_.Update(status);
  return absl::OkStatus();
}

absl::Status Fence::MarkEverything() {
  if (hooks().capturing()) return DuringCapture();
  CUcontext current = nullptr;
  gpu::driver().ctx_get_current(&current);
  bool current_is_marked = current == nullptr;
  for (int index = 0; index < gpu::Count(); ++index) {
    if (!gpu::HasPrimaryContext(index)) continue;
    const absl::StatusOr<CUcontext> context = gpu::PrimaryContext(index);
    RETURN_IF_ERROR(
        UnlessContextFailed(context.ok() ? MarkContext(index, *context) : context.status()));
    current_is_marked |= context.value_or(nullptr) == current;
  }
  if (current_is_marked) return absl::OkStatus();
  return gpu::Check(gpu::driver().ctx_synchronize(), "waiting for the current context");
}

absl::Status Fence::MarkContext(int gpu, CUcontext context) {
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(context));
  // This finds a capture only if its stream blocks with the default one.
  if (IsCapturing(cudaStreamLegacy)) return DuringCapture();
  if (gpu::driver().ctx_record_event == nullptr) return KeepIfPending(ContextSync::Start(context));
  ASSIGN_OR_RETURN(Event event, TakeEvent(gpu));
  const CUresult result = gpu::driver().ctx_record_event(context, event.get());
  if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) return DuringCapture();
  RETURN_IF_ERROR(gpu::Check(result, "marking queued GPU work"));
  return KeepIfPending(std::move(event));
}

absl::Status Fence::MarkNamed(Device device, uintptr_t handle) {
  if (gpu::Count() == 1 || !gpu::IsDefault(gpu::AsStream(handle))) {
    return MarkStream(GpuFor(device), handle);
  }
  const int tagged = gpu::TaggedGpu(handle);
  const int meant = tagged >= 0 ? tagged : Device::Current().index();
  if (device.is_gpu()) RETURN_IF_ERROR(UnlessContextFailed(MarkStream(device.index(), handle)));
  // A GPU that has no context has no work, unless the current context is not a primary one.
  CUcontext current = nullptr;
  gpu::driver().ctx_get_current(&current);
  const bool has_context =
      gpu::HasPrimaryContext(meant) || (current != nullptr && meant == Device::Current().index());
  return meant != device.index() && has_context ? MarkStream(meant, handle) : absl::OkStatus();
}

absl::Status Fence::MarkStream(int gpu, uintptr_t handle) {
  cudaStream_t stream = gpu::AsStream(handle);
  ASSIGN_OR_RETURN(CUcontext context, gpu::ContextOf(stream, gpu));
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(context));
  if (IsCapturing(stream)) return DuringCapture();
  const int index = CurrentPrimary();
  if (index < 0) return gpu::Check(cudaStreamSynchronize(stream), "waiting for the stream");
  ASSIGN_OR_RETURN(Event event, TakeEvent(index));
  RETURN_IF_ERROR(gpu::Check(cudaEventRecord(event.get(), stream), "marking the stream"));
  return KeepIfPending(std::move(event));
}

absl::Status Fence::KeepIfPending(Event event) {
  ASSIGN_OR_RETURN(const bool reached, IsReached(event.get()));
  if (!reached) events_.push_back(std::move(event));
  return absl::OkStatus();
}

absl::Status Fence::KeepIfPending(ContextSync sync) {
  ASSIGN_OR_RETURN(const bool ended, sync.HasEnded());
  if (!ended) syncs_.push_back(sync);
  return absl::OkStatus();
}

absl::StatusOr<bool> Fence::Query(const Event& event) {
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(event.get_deleter().gpu));
  return IsReached(event.get());
}

absl::StatusOr<bool> Fence::HasEnded() const {
  absl::Status work = failure_;
  for (const Event& event : events_) {
    const absl::StatusOr<bool> reached = Query(event);
    if (!reached.value_or(gpu::IsContextFailure(reached.status()))) return false;
    work.Update(reached.status());
  }
  for (const ContextSync& sync : syncs_) {
    const absl::StatusOr<bool> ended = sync.HasEnded();
    if (!ended.value_or(true)) return false;
    work.Update(ended.status());
  }
  RETURN_IF_ERROR(work);
  return true;
}

absl::Status Fence::Wait(const Interruption& interruption) const {
  if (!pending() || !failure_.ok()) return failure_;
  const Trace trace("wait for the GPU");
  const auto all_reached = [this]() -> absl::StatusOr<bool> {
    bool all = true;
    for (const Event& event : events_) {
      ASSIGN_OR_RETURN(const bool reached, Query(event));
      all &= reached;
    }
    for (const ContextSync& sync : syncs_) {
      ASSIGN_OR_RETURN(const bool ended, sync.HasEnded());
      all &= ended;
    }
    return all;
  };
  // It polls, since cudaEventSynchronize cannot be interrupted.
  return WaitUntil(all_reached, kGpuBackoff, interruption).status();
}

absl::Status Fence::Precede(Device device, uintptr_t stream) const {
  RETURN_IF_ERROR(failure_);
  if (!syncs_.empty()) return Wait({});
  for (const Event& event : events_) {
    ASSIGN_OR_RETURN(CUcontext context, gpu::ContextOf(gpu::AsStream(stream), GpuFor(device)));
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(context));
    RETURN_IF_ERROR(gpu::Check(cudaStreamWaitEvent(gpu::AsStream(stream), event.get()),
                               "ordering two streams"));
  }
  return absl::OkStatus();
}

absl::Status AwaitWork(Device device, Stream stream, const Interruption& interruption) {
  ASSIGN_OR_RETURN(const Fence fence, Fence::Mark(device, stream));
  return fence.Wait(interruption);
}

void NoteStream(Stream stream) {
  if (stream) streams_named.fetch_add(1, std::memory_order_relaxed);
}

uint64_t StreamsNamed() { return streams_named.load(std::memory_order_relaxed); }

bool LooksIdle(int gpu) {
  const auto scope = gpu::Scope::Enter(gpu);
  return !scope.ok() ||
         (!IsCapturing(cudaStreamLegacy) && cudaStreamQuery(cudaStreamLegacy) != cudaErrorNotReady);
}

}  // namespace bufsrv::internal
