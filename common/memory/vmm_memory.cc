// GPU memory that belongs to no process: it lives while anyone has its descriptor or a mapping.
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "common/memory/cuda_driver.h"
#include "common/memory/gpu_source.h"
#include "common/memory/memory.h"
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

class VmmRegion final : public Region {
 public:
  VmmRegion(int index, Fd descriptor, int64_t bytes)
      : index_(index), descriptor_(std::move(descriptor)), bytes_(bytes) {}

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
    CUmemGenericAllocationHandle handle = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* const shared = reinterpret_cast<void*>(intptr_t{descriptor_.get()});
    RETURN_IF_ERROR(
        Check(driver().mem_import(&handle, shared, kShareAs), "cuMemImportFromShareableHandle"));
    const absl::Cleanup release = [&] { driver().mem_release(handle); };
    return Map(handle);
  }

  // Maps the memory, which the mapping then keeps alive. The GPU's context must be current.
  absl::Status Map(CUmemGenericAllocationHandle handle) {
    CUdeviceptr address = 0;
    RETURN_IF_ERROR(Check(driver().mem_reserve(&address, bytes_, 0, 0, 0), "cuMemAddressReserve"));
    absl::Cleanup give_back = [&] { driver().mem_free_address(address, bytes_); };
    RETURN_IF_ERROR(Check(driver().mem_map(address, bytes_, 0, handle, 0), "cuMemMap"));
    absl::Cleanup unmap = [&] { driver().mem_unmap(address, bytes_); };
    const CUmemAccessDesc access = {LocationOf(index_), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    RETURN_IF_ERROR(Check(driver().mem_set_access(address, bytes_, &access, 1), "cuMemSetAccess"));
    // Of threads that race here, the first keeps its mapping.
    if (CUdeviceptr none = 0; address_.compare_exchange_strong(none, address)) {
      std::move(unmap).Cancel();
      std::move(give_back).Cancel();
    }
    return absl::OkStatus();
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
  std::atomic<CUdeviceptr> address_ = 0;
};

class VmmSource final : public GpuSource {
 public:
  using GpuSource::GpuSource;

  absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) override {
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index()));
    // None of the calls below fails in a context that has, though cudaMalloc does.
    if (const cudaError_t state = cudaStreamQuery(cudaStreamLegacy); state != cudaErrorNotReady) {
      RETURN_IF_ERROR(Check(state, "the CUDA context has failed"));
    }
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = kShareAs;
    properties.location = LocationOf(index());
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

std::unique_ptr<Region> AdoptVmmMemory(int index, Fd descriptor, int64_t bytes) {
  return std::make_unique<VmmRegion>(index, std::move(descriptor), bytes);
}

absl::StatusOr<std::unique_ptr<Region>> MapVmmMemory(int index, Fd descriptor, int64_t bytes) {
  auto region = std::make_unique<VmmRegion>(index, std::move(descriptor), bytes);
  RETURN_IF_ERROR(region->EnsureMapped());
  // Starts the runtime, as every other kind of mapping does: callers rely on its exit handler.
  ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(index));
  cudaPointerAttributes ignored;
  RETURN_IF_ERROR(Check(cudaPointerGetAttributes(&ignored, region->data()), "starting CUDA"));
  region->CloseDescriptor();  // A forked child would keep the memory with it.
  return region;
}

}  // namespace bufsrv
