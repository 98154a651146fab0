// GPU memory from cudaMalloc, shared by a cudaIpcMemHandle_t.
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "common/memory/cuda_driver.h"
#include "common/memory/gpu_source.h"
#include "common/memory/memory.h"
#include "common/memory/peers.h"
#include "common/util/mutex.h"
#include "common/util/status.h"

namespace bufsrv {
namespace {

// The driver may refuse a handle that another thread is opening or closing just then.
cudaError_t OpenWhenFree(void** data, const cudaIpcMemHandle_t& handle, int most_tries) {
  for (int tries = 1;; ++tries) {
    const cudaError_t result = cudaIpcOpenMemHandle(data, handle, cudaIpcMemLazyEnablePeerAccess);
    if (result != cudaErrorAlreadyMapped || tries == most_tries) return result;
    cudaGetLastError();
    usleep(1000);
  }
}

// The driver refuses a handle that has this process's pid, though in another pid namespace that is
// another process's. The handle is opaque, so each word that could be the pid is tried with a
// value that no process has. A change to any other word leaves the refusal as it was.
cudaError_t Open(void** data, const cudaIpcMemHandle_t& handle, int most_tries) {
  constexpr uint32_t kNoPid = 1 << 30;
  cudaError_t result = OpenWhenFree(data, handle, most_tries);
  const auto words = std::bit_cast<std::array<uint32_t, sizeof handle / sizeof(uint32_t)>>(handle);
  for (size_t index = 0; index < words.size() && result == cudaErrorDeviceUninitialized; ++index) {
    if (words[index] != static_cast<uint32_t>(getpid())) continue;
    auto changed = words;
    changed[index] |= kNoPid;
    cudaGetLastError();
    if (OpenWhenFree(data, std::bit_cast<cudaIpcMemHandle_t>(changed), most_tries) == cudaSuccess) {
      result = cudaSuccess;
    }
  }
  return result;
}

// A failure means that the context has failed or is going, and the memory goes with it.
void GiveBack(cudaError_t (*free)(void*), int index, void* data) {
  if (const auto scope = gpu::Scope::Enter(index); scope.ok()) {
    gpu::Check(free(data), "giving GPU memory back").IgnoreError();
  }
}

class IpcRegion : public Region {
 public:
  IpcRegion(int index, void* data, const cudaIpcMemHandle_t& handle = {})
      : index_(index), data_(data), handle_(handle) {}

  std::byte* data() const final { return static_cast<std::byte*>(data_); }
  std::string ipc_handle() const final { return {handle_.reserved, sizeof handle_.reserved}; }

 protected:
  const int index_;
  void* const data_;
  cudaIpcMemHandle_t handle_;
};

class OwnedIpcRegion final : public IpcRegion {
 public:
  using IpcRegion::IpcRegion;
  ~OwnedIpcRegion() override { GiveBack(cudaFree, index_, data_); }

  absl::Status Export() {
    return gpu::Check(cudaIpcGetMemHandle(&handle_, data_), "cudaIpcGetMemHandle");
  }
};

class ImportedIpcRegion final : public IpcRegion {
 public:
  using IpcRegion::IpcRegion;
  ~ImportedIpcRegion() override {
    for (const int peer : reached_) GiveBack(cudaIpcCloseMemHandle, peer, data_);
    GiveBack(cudaIpcCloseMemHandle, index_, data_);
  }

  // A handle maps memory for the context that opens it. Making a context for every peer would take
  // hundreds of MiB of each.
  void ReachPeers() override {
    if (!has_untried_ || !gpu::Active()) return;
    MutexLock lock(&mutex_);
    for (auto peer = untried_.begin(); peer != untried_.end();) {
      if (!gpu::HasPrimaryContext(*peer)) {
        ++peer;
        continue;
      }
      if (OpenFor(*peer)) reached_.push_back(*peer);
      peer = untried_.erase(peer);
    }
    has_untried_ = !untried_.empty();
  }

 private:
  bool OpenFor(int peer) const {
    const auto scope = gpu::Scope::Enter(peer);
    void* data = nullptr;
    if (!scope.ok() || !gpu::Check(Open(&data, handle_, /*most_tries=*/1), "").ok()) return false;
    // CUDA does not promise the same address, and a view has only one.
    if (data != data_) GiveBack(cudaIpcCloseMemHandle, peer, data);
    return data == data_;
  }

  Mutex mutex_;
  absl::InlinedVector<int, 8> untried_ = gpu::PeersOf(index_);
  absl::InlinedVector<int, 8> reached_;
  std::atomic<bool> has_untried_ = !untried_.empty();  // read without the mutex
};

class IpcSource final : public GpuSource {
 public:
  using GpuSource::GpuSource;

  absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) override {
    RETURN_IF_ERROR(CheckRoomForMapping());
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index()));
    void* data = nullptr;
    RETURN_IF_ERROR(gpu::Check(cudaMalloc(&data, bytes), "cudaMalloc"));
    auto region = std::make_unique<OwnedIpcRegion>(index(), data);
    RETURN_IF_ERROR(region->Export());
    return region;
  }
};

}  // namespace

std::unique_ptr<MemorySource> IpcMemory(int index) { return std::make_unique<IpcSource>(index); }

absl::StatusOr<std::unique_ptr<Region>> MapIpcMemory(int index, const std::string& ipc_handle) {
  cudaIpcMemHandle_t handle;
  if (ipc_handle.size() != sizeof handle) {
    return Invalid("an IPC handle has ", sizeof handle, " bytes, not ", ipc_handle.size());
  }
  std::memcpy(&handle, ipc_handle.data(), sizeof handle);
  RETURN_IF_ERROR(CheckRoomForMapping());
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index));
  void* data = nullptr;
  RETURN_IF_ERROR(gpu::Check(Open(&data, handle, /*most_tries=*/1000), "cudaIpcOpenMemHandle"));
  return std::make_unique<ImportedIpcRegion>(index, data, handle);
}

}  // namespace bufsrv
