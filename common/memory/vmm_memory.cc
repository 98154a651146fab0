// GPU memory that belongs to no process: it lives while anyone has its descriptor or a mapping.
#include <atomic>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/memory/cuda_driver.h"
#include "common/memory/gpu_source.h"
#include "common/memory/memory.h"
#include "common/memory/peers.h"
#include "common/util/status.h"

namespace bufsrv {
namespace {

using gpu::Check;
using gpu::driver;

constexpr CUmemAllocationHandleType kShareAs = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation LocationOf(int index) {
  CUmemLocation location = {};  // NOLINT(bugprone-invalid-enum-default-initialization)
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = index;
  return location;
}

// These need the GPU's context to be current.

absl::StatusOr<CUmemGenericAllocationHandle> Import(const Fd& descriptor) {
  CUmemGenericAllocationHandle handle = 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* const shared = reinterpret_cast<void*>(intptr_t{descriptor.get()});
  RETURN_IF_ERROR(
      Check(driver().mem_import(&handle, shared, kShareAs), "cuMemImportFromShareableHandle"));
  return handle;
}

absl::Status SetAccessOf(int gpu, CUdeviceptr address, int64_t bytes, CUmemAccess_flags flags) {
  const CUmemAccessDesc access = {LocationOf(gpu), flags};
  return Check(driver().mem_set_access(address, bytes, &access, 1), "cuMemSetAccess");
}

// Sets it for the memory's GPU and for its peers, which cudaDeviceEnablePeerAccess() does not do. A
// peer that refuses, as one with too many peers does, is left out.
absl::Status SetAccess(int index, CUdeviceptr address, int64_t bytes, CUmemAccess_flags flags) {
  RETURN_IF_ERROR(SetAccessOf(index, address, bytes, flags));
  for (const int peer : gpu::PeersOf(index)) SetAccessOf(peer, address, bytes, flags).IgnoreError();
  return absl::OkStatus();
}

// After a failure, nothing is mapped at the address.
absl::Status MapAt(int index, CUdeviceptr address, int64_t bytes,
                   CUmemGenericAllocationHandle handle, CUmemAccess_flags flags) {
  RETURN_IF_ERROR(Check(driver().mem_map(address, bytes, 0, handle, 0), "cuMemMap"));
  absl::Status status = SetAccess(index, address, bytes, flags);
  if (!status.ok()) driver().mem_unmap(address, bytes);
  return status;
}

// Every other kind of mapping starts the runtime, and callers rely on its exit handler.
absl::Status StartRuntime(const void* any_address) {
  cudaPointerAttributes ignored;
  return Check(cudaPointerGetAttributes(&ignored, any_address), "starting CUDA");
}

class VmmRegion final : public Region {
 public:
  VmmRegion(int index, Fd descriptor, int64_t bytes, bool readonly = false)
      : index_(index),
        descriptor_(std::move(descriptor)),
        bytes_(bytes),
        first_access_(readonly ? CU_MEM_ACCESS_FLAGS_PROT_READ
                               : CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {}

  // Unlike cudaFree, this waits for no kernel. Releases have waited for them already.
  ~VmmRegion() override {
    if (address_ == 0) return;
    if (const auto scope = gpu::Scope::Enter(index_); scope.ok()) {
      driver().mem_unmap(address_, bytes_);
      driver().mem_free_address(address_, bytes_);
    }
  }

  absl::Status EnsureMapped() override {
    if (address_ != 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index_));
    ASSIGN_OR_RETURN(const CUmemGenericAllocationHandle handle, Import(descriptor_));
    const absl::Cleanup release = [&] { driver().mem_release(handle); };
    return Map(handle);
  }

  // Maps the memory, which the mapping then keeps alive. The GPU's context must be current.
  absl::Status Map(CUmemGenericAllocationHandle handle) {
    RETURN_IF_ERROR(CheckRoomForMapping());
    CUdeviceptr address = 0;
    RETURN_IF_ERROR(Check(driver().mem_reserve(&address, bytes_, 0, 0, 0), "cuMemAddressReserve"));
    absl::Cleanup give_back = [&] { driver().mem_free_address(address, bytes_); };
    RETURN_IF_ERROR(MapAt(index_, address, bytes_, handle, first_access_));
    absl::Cleanup unmap = [&] { driver().mem_unmap(address, bytes_); };
    // Of threads that race here, the first keeps its mapping.
    if (CUdeviceptr none = 0; address_.compare_exchange_strong(none, address)) {
      std::move(unmap).Cancel();
      std::move(give_back).Cancel();
    }
    return absl::OkStatus();
  }

  absl::Status Protect() override {
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index_));
    return SetAccess(index_, address_, bytes_, CU_MEM_ACCESS_FLAGS_PROT_READ);
  }

  void CloseDescriptor() { descriptor_ = Fd(); }

  std::byte* data() const override {
    return reinterpret_cast<std::byte*>(address_.load());  // NOLINT(performance-no-int-to-ptr)
  }
  int descriptor() const override { return descriptor_.get(); }

 private:
  const int index_;
  Fd descriptor_;
  const int64_t bytes_;
  const CUmemAccess_flags first_access_;
  std::atomic<CUdeviceptr> address_ = 0;
};

class VmmRange final : public Window {
 public:
  VmmRange(int index, CUdeviceptr address, int64_t bytes)
      : index_(index), address_(address), bytes_(bytes) {}
  ~VmmRange() override {
    Clear();
    if (const auto scope = gpu::Scope::Enter(index_); scope.ok()) {
      driver().mem_free_address(address_, bytes_);
    }
  }

  std::byte* data() const override {
    return reinterpret_cast<std::byte*>(address_);  // NOLINT(performance-no-int-to-ptr)
  }

  absl::Status Show(const Fd& descriptor, int64_t bytes) override {
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index_));
    Shown other = {.bytes = bytes};
    ASSIGN_OR_RETURN(other.handle, Import(descriptor));
    if (shown_.bytes > 0) driver().mem_unmap(address_, shown_.bytes);
    absl::Status status = Map(other);
    if (status.ok()) std::swap(shown_, other);
    if (!status.ok() && shown_.bytes > 0) Map(shown_).IgnoreError();
    if (other.bytes > 0) driver().mem_release(other.handle);
    return status;
  }

  void Clear() override {
    const Shown old = std::exchange(shown_, {});
    if (const auto scope = gpu::Scope::Enter(index_); scope.ok() && old.bytes > 0) {
      driver().mem_unmap(address_, old.bytes);
      driver().mem_release(old.handle);
    }
  }

 private:
  struct Shown {
    CUmemGenericAllocationHandle handle = 0;
    int64_t bytes = 0;  // 0 if there is nothing
  };

  absl::Status Map(const Shown& memory) const {
    return MapAt(index_, address_, memory.bytes, memory.handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
  }

  const int index_;
  const CUdeviceptr address_;
  const int64_t bytes_;
  Shown shown_;
};

class VmmSource final : public GpuSource {
 public:
  using GpuSource::GpuSource;

  absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) override {
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index()));
    // Unlike cudaMalloc, the calls below succeed in a context that has failed, so check first.
    if (const cudaError_t state = cudaStreamQuery(cudaStreamLegacy); state != cudaErrorNotReady) {
      RETURN_IF_ERROR(Check(state, "the CUDA context has failed"));
    }
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = kShareAs;
    properties.location = LocationOf(index());
    // Without this, a network card could not reach the memory.
    int takes_rdma = 0;
    driver().device_get_attribute(
        &takes_rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, index());
    properties.allocFlags.gpuDirectRDMACapable = takes_rdma != 0 ? 1 : 0;
    CUmemGenericAllocationHandle handle = 0;
    RETURN_IF_ERROR(Check(driver().mem_create(&handle, bytes, &properties, 0), "cuMemCreate"));
    const absl::Cleanup release = [&] { driver().mem_release(handle); };
    int descriptor = -1;
    RETURN_IF_ERROR(Check(driver().mem_export(&descriptor, handle, kShareAs, 0),
                          "cuMemExportToShareableHandle"));
    auto region = std::make_unique<VmmRegion>(index(), Fd(descriptor), bytes);
    RETURN_IF_ERROR(region->Map(handle));
    return region;
  }
};

}  // namespace

std::unique_ptr<MemorySource> VmmMemory(int index) { return std::make_unique<VmmSource>(index); }

absl::StatusOr<std::unique_ptr<Window>> VmmWindow(int index, int64_t bytes) {
  RETURN_IF_ERROR(CheckRoomForMapping());
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index));
  CUdeviceptr address = 0;
  RETURN_IF_ERROR(Check(driver().mem_reserve(&address, bytes, 0, 0, 0), "cuMemAddressReserve"));
  auto window = std::make_unique<VmmRange>(index, address, bytes);
  RETURN_IF_ERROR(StartRuntime(window->data()));
  return window;
}

std::unique_ptr<Region> AdoptVmmMemory(int index, Fd descriptor, int64_t bytes) {
  return std::make_unique<VmmRegion>(index, std::move(descriptor), bytes);
}

absl::StatusOr<std::unique_ptr<Region>> MapVmmMemory(int index, Fd descriptor, int64_t bytes,
                                                     bool readonly) {
  auto region = std::make_unique<VmmRegion>(index, std::move(descriptor), bytes, readonly);
  RETURN_IF_ERROR(region->EnsureMapped());
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index));
  RETURN_IF_ERROR(StartRuntime(region->data()));
  region->CloseDescriptor();  // A forked child's copy would keep the memory allocated.
  return region;
}

}  // namespace bufsrv
