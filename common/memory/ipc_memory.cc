// GPU memory from cudaMalloc, shared by a cudaIpcMemHandle_t.
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>

#include "common/memory/cuda_driver.h"
#include "common/memory/gpu_source.h"
#include "common/memory/memory.h"
#include "common/util/status.h"

namespace bufsrv {
namespace {

class IpcRegion final : public Region {
 public:
  using Free = cudaError_t (*)(void*);

  IpcRegion(int index, void* data, Free free, const cudaIpcMemHandle_t& handle = {})
      : index_(index), data_(data), free_(free), handle_(handle) {}
  ~IpcRegion() override {
    // A failure here means that the context has failed or is going, and the memory goes with it.
    if (const auto scope = gpu::Scope::Enter(index_); scope.ok()) {
      gpu::Check(free_(data_), "giving GPU memory back").IgnoreError();
    }
  }

  absl::Status Export() {
    return gpu::Check(cudaIpcGetMemHandle(&handle_, data_), "cudaIpcGetMemHandle");
  }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }
  std::string ipc_handle() const override { return {handle_.reserved, sizeof handle_.reserved}; }

 private:
  const int index_;
  void* const data_;
  const Free free_;
  cudaIpcMemHandle_t handle_;
};

class IpcSource final : public GpuSource {
 public:
  using GpuSource::GpuSource;

  absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) override {
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index()));
    void* data = nullptr;
    RETURN_IF_ERROR(gpu::Check(cudaMalloc(&data, bytes), "cudaMalloc"));
    auto region = std::make_unique<IpcRegion>(index(), data, cudaFree);
    RETURN_IF_ERROR(region->Export());
    return region;
  }
};

// The driver refuses a handle that has this process's pid, though in another pid namespace that is
// another process's. The handle is opaque, so each word that could be the pid is tried with a
// value that no process has. A change to any other word leaves the refusal as it was.
cudaError_t Open(void** data, const cudaIpcMemHandle_t& handle) {
  constexpr uint32_t kNoPid = 1 << 30;
  cudaError_t result = cudaIpcOpenMemHandle(data, handle, cudaIpcMemLazyEnablePeerAccess);
  const auto words = std::bit_cast<std::array<uint32_t, sizeof handle / sizeof(uint32_t)>>(handle);
  for (size_t index = 0; index < words.size() && result == cudaErrorDeviceUninitialized; ++index) {
    if (words[index] != static_cast<uint32_t>(getpid())) continue;
    auto changed = words;
    changed[index] |= kNoPid;
    cudaGetLastError();
    if (cudaIpcOpenMemHandle(data, std::bit_cast<cudaIpcMemHandle_t>(changed),
                             cudaIpcMemLazyEnablePeerAccess) == cudaSuccess) {
      result = cudaSuccess;
    }
  }
  return result;
}

}  // namespace

std::unique_ptr<MemorySource> IpcMemory(int index) { return std::make_unique<IpcSource>(index); }

absl::StatusOr<std::unique_ptr<Region>> MapIpcMemory(int index, const std::string& ipc_handle) {
  cudaIpcMemHandle_t handle;
  if (ipc_handle.size() != sizeof handle) {
    return Invalid("an IPC handle has ", sizeof handle, " bytes, not ", ipc_handle.size());
  }
  std::memcpy(&handle, ipc_handle.data(), sizeof handle);
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index));
  void* data = nullptr;
  RETURN_IF_ERROR(gpu::Check(Open(&data, handle), "cudaIpcOpenMemHandle"));
  return std::make_unique<IpcRegion>(index, data, cudaIpcCloseMemHandle, handle);
}

}  // namespace bufsrv
