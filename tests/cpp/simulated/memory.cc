// Making, sharing and copying memory. What processes share is a memfd, whose name is its GPU's
// number.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

#include "tests/cpp/simulated/address_space.h"
#include "tests/cpp/simulated/gpu.h"

namespace bufsrv::test::simulated {
namespace {

constexpr size_t kGpuBytes = size_t{4} << 30;
constexpr size_t kVmmUnit = 2 << 20;

std::atomic<bool> pins = true;
thread_local int pinnings = 0;

AddressSpace& space() { return AddressSpace::Get(); }
int CurrentIndex() { return IndexOf(&Current()); }

std::byte* At(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

int NewFile(int index, size_t bytes) {
  const int fd = memfd_create(std::to_string(NumberOf(index)).c_str(), MFD_CLOEXEC);
  return ftruncate(fd, static_cast<off_t>(bytes)) == 0 ? fd : -1;
}

int GpuOfFile(int fd) {
  const std::string name = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd));
  return IndexOfNumber(std::stoi(name.substr(std::strlen("/memfd:"))));
}

std::byte* Reserve(size_t bytes, void* at = nullptr) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
  return static_cast<std::byte*>(mmap(at, bytes, PROT_NONE, flags, -1, 0));
}

// Maps the file, or with -1 memory of its own.
std::byte* Add(const Mapping& mapping, int fd, std::byte* at = nullptr) {
  const std::scoped_lock lock(space().mutex);
  if (at == nullptr) at = Reserve(mapping.bytes);
  if (fd >= 0 && mmap(at, mapping.bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0) != at) abort();
  space().mappings.insert_or_assign(at, mapping);
  return at;
}

cudaError_t Remove(void* data, Mapping::Kind kind) {
  const std::scoped_lock lock(space().mutex);
  const auto found = space().mappings.find(static_cast<std::byte*>(data));
  if (found == space().mappings.end() || found->second.kind != kind) return cudaErrorInvalidValue;
  if (kind == Mapping::kVmm) {
    Reserve(found->second.bytes, data);
  } else if (kind != Mapping::kPinned) {
    munmap(data, found->second.bytes);
  }
  if (found->second.fd >= 0) close(found->second.fd);
  space().mappings.erase(found);
  return cudaSuccess;
}

// A copy of the device memory's mapping. For the host's memory, `gpu` is -1.
Mapping Describe(const void* data, size_t bytes = 1) {
  const std::scoped_lock lock(space().mutex);
  const Mapping* const found = space().Find(data, bytes);
  return found != nullptr ? *found : Mapping{Mapping::kPinned, 0, -1};
}

cudaError_t QueueCopy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (const Mapping target = Describe(to); target.kind == Mapping::kVmm) {
    if ((target.AccessOf(target.gpu) & PROT_WRITE) == 0) return cudaErrorInvalidValue;
  }
  if (Describe(from).bytes > 0) return Enqueue(stream, [=] { space().Copy(to, from, bytes); });
  // Pageable memory is read before the call returns.
  const auto* const first = static_cast<const std::byte*>(from);
  return Enqueue(stream, [to, staged = std::vector(first, first + bytes)] {
    space().Copy(to, staged.data(), staged.size());
  });
}

struct IpcHandle {
  pid_t pid;
  int fd;
};

}  // namespace

int PinningsOnThisThread() { return pinnings; }
void RefusePinning() { pins = false; }

}  // namespace bufsrv::test::simulated

using namespace bufsrv::test::simulated;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Give(bytes, kGpuBytes); }

cudaError_t __wrap_cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kGpuBytes;
  return cudaSuccess;
}

// It takes the two attributes that bufsrv asks for.
CUresult cuPointerGetAttributes(unsigned int, CUpointer_attribute*, void** out, CUdeviceptr at) {
  const Mapping mapping = Describe(At(at));
  if (mapping.bytes == 0) return CUDA_SUCCESS;
  Give(static_cast<unsigned int*>(out[0]),
       mapping.gpu < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
  return Give(static_cast<int*>(out[1]), mapping.gpu);
}

cudaError_t __wrap_cudaPointerGetAttributes(cudaPointerAttributes* out, const void* data) {
  const bool reaches = Describe(data).AccessOf(CurrentIndex()) != PROT_NONE;
  out->devicePointer = reaches ? const_cast<void*>(data) : nullptr;
  return cudaSuccess;
}

cudaError_t __wrap_cudaMalloc(void** data, size_t bytes) {
  if (bytes > kGpuBytes) return cudaErrorMemoryAllocation;
  const int fd = NewFile(CurrentIndex(), bytes);
  *data = Add({Mapping::kMalloc, bytes, CurrentIndex(), fd}, fd);
  return cudaSuccess;
}

cudaError_t __wrap_cudaFree(void* data) { return Remove(data, Mapping::kMalloc); }

cudaError_t __wrap_cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  const IpcHandle fields = {getpid(), Describe(data).fd};
  std::memcpy(handle, &fields, sizeof fields);
  return fields.fd >= 0 ? cudaSuccess : cudaErrorInvalidValue;
}

// The memory is mapped for the current context alone.
cudaError_t __wrap_cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned int) {
  IpcHandle fields = {};
  std::memcpy(&fields, &handle, sizeof fields);
  const std::string path =
      "/proc/" + std::to_string(fields.pid) + "/fd/" + std::to_string(fields.fd);
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  struct stat file = {};
  if (fd < 0 || fstat(fd, &file) != 0) return cudaErrorInvalidValue;
  const int index = CurrentIndex();
  const int owner = GpuOfFile(fd);
  const bool reaches = owner == index || (owner >= 0 && ArePeers(index, owner));
  const std::scoped_lock lock(space().mutex);
  *data = nullptr;
  for (const auto& [at, mapping] : space().mappings) {
    if (mapping.file == file.st_ino && (mapping.opened.at(index) > 0 || !HostIs("moving"))) {
      *data = at;
    }
  }
  if (reaches && *data == nullptr) {
    *data =
        Add({Mapping::kImported, static_cast<size_t>(file.st_size), owner, -1, file.st_ino}, fd);
  }
  close(fd);
  if (!reaches) return cudaErrorPeerAccessUnsupported;
  ++space().Find(*data)->opened.at(index);
  return cudaSuccess;
}

cudaError_t __wrap_cudaIpcCloseMemHandle(void* data) {
  const std::scoped_lock lock(space().mutex);
  Mapping* const mapping = space().Find(data);
  if (mapping == nullptr || mapping->opened.at(CurrentIndex()) == 0) return cudaErrorInvalidValue;
  --mapping->opened.at(CurrentIndex());
  return mapping->opened == std::array{0, 0, 0} ? Remove(data, Mapping::kImported) : cudaSuccess;
}

// A handle is a descriptor.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  if (bytes > kGpuBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  if (bytes % kVmmUnit != 0) return CUDA_ERROR_INVALID_VALUE;
  return Give(handle, NewFile(properties->location.id, bytes));
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return close(static_cast<int>(handle)) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return Give(static_cast<int*>(out), fcntl(static_cast<int>(handle), F_DUPFD_CLOEXEC, 0));
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType) {
  const auto fd = static_cast<int>(reinterpret_cast<intptr_t>(shared));
  return GpuOfFile(fd) >= 0 ? Give(handle, fcntl(fd, F_DUPFD_CLOEXEC, 0))
                            : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuMemAddressReserve(CUdeviceptr* at, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return Give(at, reinterpret_cast<CUdeviceptr>(Reserve(bytes)));
}
CUresult cuMemAddressFree(CUdeviceptr at, size_t bytes) {
  return munmap(At(at), bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemMap(CUdeviceptr at, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  if (Describe(At(at)).bytes > 0) return CUDA_ERROR_INVALID_VALUE;
  const auto fd = static_cast<int>(handle);
  Add({Mapping::kVmm, bytes, GpuOfFile(fd)}, fd, At(at));
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr at, size_t) {
  return static_cast<CUresult>(Remove(At(at), Mapping::kVmm));
}
CUresult cuMemSetAccess(CUdeviceptr at, size_t bytes, const CUmemAccessDesc* access, size_t) {
  const std::scoped_lock lock(space().mutex);
  Mapping* const mapping = space().Find(At(at), bytes);
  const int index = access->location.id;
  if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (index != mapping->gpu && !ArePeers(index, mapping->gpu)) return CUDA_ERROR_INVALID_DEVICE;
  static_assert(CU_MEM_ACCESS_FLAGS_PROT_READWRITE == (PROT_READ | PROT_WRITE));
  return Give(&mapping->access.at(index), access->flags);
}

// A pool is its GPU's context.
cudaError_t __wrap_cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = reinterpret_cast<cudaMemPool_t>(&ContextAt(properties->location.id));
  return cudaSuccess;
}
cudaError_t __wrap_cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) {
  return cudaSuccess;
}
cudaError_t __wrap_cudaMemPoolDestroy(cudaMemPool_t) { return cudaSuccess; }
cudaError_t __wrap_cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t pool,
                                           cudaStream_t) {
  if (bytes > kGpuBytes) return cudaErrorMemoryAllocation;
  *data = Add({Mapping::kPool, bytes, IndexOf(reinterpret_cast<CUctx_st*>(pool))}, -1);
  return cudaSuccess;
}
cudaError_t __wrap_cudaMallocAsync(void** data, size_t bytes, cudaStream_t stream) {
  return __wrap_cudaMallocFromPoolAsync(data, bytes, reinterpret_cast<cudaMemPool_t>(&Current()),
                                        stream);
}
cudaError_t __wrap_cudaFreeAsync(void* data, cudaStream_t stream) {
  return Enqueue(stream, [data] { Remove(data, Mapping::kPool); });
}

cudaError_t __wrap_cudaHostRegister(void* data, size_t bytes, unsigned int) {
  ++pinnings;
  if (!pins) return cudaErrorNotSupported;
  Add({Mapping::kPinned, bytes, -1}, -1, static_cast<std::byte*>(data));
  return cudaSuccess;
}
cudaError_t __wrap_cudaHostUnregister(void* data) { return Remove(data, Mapping::kPinned); }
cudaError_t __wrap_cudaHostGetDevicePointer(void** on_gpu, void* on_host, unsigned int) {
  *on_gpu = on_host;
  return Current().error;
}

// Only cudaMalloc memory can be copied from a context that cannot reach it.
cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  for (const Mapping& side : {Describe(to, bytes), Describe(from, bytes)}) {
    const bool needs_access = side.kind == Mapping::kPool || side.kind == Mapping::kVmm;
    if (needs_access && side.AccessOf(CurrentIndex()) == PROT_NONE) return cudaErrorInvalidValue;
  }
  return QueueCopy(to, from, bytes, stream);
}

cudaError_t __wrap_cudaMemcpyPeerAsync(void* to, int to_gpu, const void* from, int from_gpu,
                                       size_t bytes, cudaStream_t stream) {
  if (Describe(to, bytes).gpu != to_gpu || Describe(from, bytes).gpu != from_gpu) {
    return cudaErrorInvalidValue;
  }
  return QueueCopy(to, from, bytes, stream);
}

cudaError_t __wrap_cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return static_cast<cudaError_t>(StartKernel(stream, [=] { std::memset(data, value, bytes); }));
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
