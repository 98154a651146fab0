#include "client/cpp/channel/own_board.h"

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_streams.h"
#include "common/util/status.h"

namespace bufsrv::internal {

OwnBoard& OwnBoard::Get() { return OnePerProcess<OwnBoard>(); }

absl::StatusOr<Fd> OwnBoard::Share() {
  MutexLock lock(&mutex_);
  if (region_ == nullptr) {
    ASSIGN_OR_RETURN(region_, HostMemory()->Allocate(sizeof(ring::Board)));
    board_ = reinterpret_cast<ring::Board*>(region_->data());
  }
  Fd copy = Fd::CopyOf(region_->descriptor());
  if (!copy.valid()) return SystemError(errno, "copying a descriptor");
  return copy;
}

uint32_t OwnBoard::NewSerial() {
  const uint32_t serial = ++last_serial_;
  return serial != 0 ? serial : ++last_serial_;
}

absl::Status OwnBoard::AddRoute(int gpu) {
  {
    MutexLock lock(&mutex_);
    if (routes_.contains(gpu)) return absl::OkStatus();
  }
  // The driver is called outside the lock, so threads may race here.
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(gpu));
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
  return absl::OkStatus();
}

void OwnBoard::Prepare(Device device) {
  // Without a route, frames are only slower.
  if (device.is_gpu()) return AddRoute(device.index()).IgnoreError();
  for (int gpu = 0; gpu::Active() && gpu < gpu::Count(); ++gpu) {
    if (gpu::HasPrimaryContext(gpu)) AddRoute(gpu).IgnoreError();
  }
}

absl::Status OwnBoard::WriteAfter(const Fence& fence, Stream stream, uint32_t serial) {
  if (!fence.is_on_streams()) return Unavailable("no stream can wait for the fence");
  mutex_.Lock();
  const auto found = routes_.find(fence.gpu());
  const Route route = found != routes_.end() ? found->second : Route();
  if (found == routes_.end()) wanted_.insert(fence.gpu());
  mutex_.Unlock();
  if (route.words == 0) return Unavailable("the GPU cannot reach the board");
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(fence.gpu()));
  if (!stream || !fence.is_on_one_gpu()) {
    stream = reinterpret_cast<uintptr_t>(route.stream);
    RETURN_IF_ERROR(fence.Precede(Device::Cuda(fence.gpu()), *stream));
  }
  const CUdeviceptr word = route.words + serial % ring::Board::kWords * sizeof serial;
  // The default flags put a memory barrier first, so whoever sees the word sees the work.
  return gpu::Check(gpu::driver().stream_write_value(gpu::AsStream(*stream), word, serial,
                                                     CU_STREAM_WRITE_VALUE_DEFAULT),
                    "cuStreamWriteValue32");
}

absl::Status OwnBoard::CheckGpus() {
  mutex_.Lock();
  const std::map<int, Route> routes = routes_;
  const std::set<int> wanted = std::exchange(wanted_, {});
  mutex_.Unlock();
  for (const int gpu : wanted) AddRoute(gpu).IgnoreError();
  for (const auto& [gpu, route] : routes) {
    const auto scope = gpu::Scope::Enter(gpu);
    // A context that has failed gives its error to every later call.
    const cudaError_t result = scope.ok() ? cudaStreamQuery(route.stream) : cudaSuccess;
    if (result == cudaErrorNotReady) continue;
    absl::Status status = gpu::Check(result, "this process's GPU work has failed");
    status.Update(scope.status());
    if (gpu::IsContextFailure(status)) return status;
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::internal
