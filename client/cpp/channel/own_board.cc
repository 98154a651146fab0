#include "client/cpp/channel/own_board.h"

#include <fcntl.h>

#include "client/cpp/runtime/process.h"
#include "common/util/status.h"

namespace bufsrv::internal {

OwnBoard& OwnBoard::Get() {
  static auto* const instance = new OwnBoard;
  return *instance;
}

absl::StatusOr<Fd> OwnBoard::Share() {
  MutexLock lock(&mutex_);
  if (region_ == nullptr) {
    ASSIGN_OR_RETURN(region_, HostMemory()->Allocate(sizeof(ring::Board)));
    board_ = reinterpret_cast<ring::Board*>(region_->data());
  }
  Fd copy(fcntl(region_->descriptor(), F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return SystemError(errno, "copying a descriptor");
  return copy;
}

uint32_t OwnBoard::NewMark() {
  const uint32_t mark = ++last_mark_;
  return mark != 0 ? mark : ++last_mark_;
}

absl::StatusOr<OwnBoard::Route> OwnBoard::RouteFrom(int gpu) {
  {
    MutexLock lock(&mutex_);
    if (const auto found = routes_.find(gpu); found != routes_.end()) return found->second;
  }
  // Outside the lock, since pinning may wait for running kernels. So threads may race here.
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(
      gpu::Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream"));
  GuardExit();
  if (!pinned_) {
    constexpr unsigned int kFlags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    const cudaError_t result = cudaHostRegister(board_, sizeof(ring::Board), kFlags);
    if (gpu::Check(result, "").ok() || result == cudaErrorHostMemoryAlreadyRegistered) {
      pinned_ = true;
    }
  }
  void* words = nullptr;
  if (pinned_) gpu::Check(cudaHostGetDevicePointer(&words, board_, 0), "").IgnoreError();
  mutex_.Lock();
  const Route route =
      routes_.try_emplace(gpu, Route{stream, reinterpret_cast<CUdeviceptr>(words)}).first->second;
  mutex_.Unlock();
  if (route.stream != stream) gpu::Check(cudaStreamDestroy(stream), "").IgnoreError();
  return route;
}

void OwnBoard::Prepare(int gpu) {
  // A failure shows again in WriteAfter().
  if (const auto scope = gpu::Scope::Enter(gpu); scope.ok()) RouteFrom(gpu).IgnoreError();
}

absl::Status OwnBoard::WriteAfter(const Fence& fence, Stream stream, uint32_t mark) {
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(fence.gpu()));
  ASSIGN_OR_RETURN(const Route route, RouteFrom(fence.gpu()));
  if (route.words == 0) return Unavailable("the GPU cannot reach the board");
  if (!stream) {
    stream = reinterpret_cast<uintptr_t>(route.stream);
    RETURN_IF_ERROR(fence.Precede(Device::Cuda(fence.gpu()), *stream));
  }
  const CUdeviceptr word = route.words + mark % ring::Board::kWords * sizeof mark;
  // The default flags put a memory barrier first, so whoever sees the word sees the work.
  return gpu::Check(gpu::driver().stream_write_value(gpu::AsStream(*stream), word, mark,
                                                     CU_STREAM_WRITE_VALUE_DEFAULT),
                    "cuStreamWriteValue32");
}

absl::Status OwnBoard::CheckGpus() {
  mutex_.Lock();
  const std::map<int, Route> routes = routes_;
  mutex_.Unlock();
  for (const auto& [gpu, route] : routes) {
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(gpu));
    // A context that has failed gives its error to every later call.
    if (const cudaError_t result = cudaStreamQuery(route.stream); result != cudaErrorNotReady) {
      RETURN_IF_ERROR(gpu::Check(result, "this process's GPU work has failed"));
    }
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::internal
