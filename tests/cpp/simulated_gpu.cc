// Built as libcuda.so.1. The linker's --wrap sends the test's runtime calls here too.
#include "tests/cpp/simulated_gpu.h"

#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

// How far some streams must get.
using Marks = std::vector<std::pair<const CUstream_st*, size_t>>;

struct CUstream_st {
  struct Item {
    std::function<void()> run;
    bool is_kernel = false;
    Marks after = {};
  };

  std::vector<Item> items;
  size_t done = 0;
  size_t allowed = 0;  // kernels before this may run
};
struct CUevent_st {
  Marks marks;
};
struct CUctx_st {};

namespace {

struct Gpu {
  std::mutex mutex;
  std::deque<CUstream_st> streams;
  std::deque<CUevent_st> events;
  CUctx_st context;
  std::atomic<bool> faulted = false;
  std::atomic<bool> capturing = false;
  std::atomic<bool> pins = true;
  std::atomic<int> writes = 0;
};

Gpu& gpu() {
  static auto* const instance = new Gpu;
  return *instance;
}

bool Reached(const Marks& marks) {
  return std::ranges::all_of(marks,
                             [](const auto& mark) { return mark.first->done >= mark.second; });
}

// Makes a change, then runs whatever can run.
template <typename Change>
cudaError_t Do(Change change) {
  const std::scoped_lock lock(gpu().mutex);
  if (gpu().faulted) return cudaErrorIllegalAddress;
  change();
  for (bool moved = true; std::exchange(moved, false);) {
    for (CUstream_st& stream : gpu().streams) {
      for (; stream.done < stream.items.size(); ++stream.done, moved = true) {
        const CUstream_st::Item& item = stream.items[stream.done];
        if ((item.is_kernel && stream.done >= stream.allowed) || !Reached(item.after)) break;
        item.run();
      }
    }
  }
  return cudaSuccess;
}

cudaError_t Query(const std::function<bool()>& is_ready) {
  bool ready = false;
  const cudaError_t result = Do([&] { ready = is_ready(); });
  return result == cudaSuccess && !ready ? cudaErrorNotReady : result;
}

template <typename T, typename Value>
CUresult Give(T* out, Value value) {
  if (out != nullptr) *out = value;
  return CUDA_SUCCESS;
}

CUstream_st& StreamAt(uintptr_t handle) {
  return *reinterpret_cast<CUstream_st*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

namespace bufsrv::test::simulated {

uintptr_t NewStream() {
  const std::scoped_lock lock(gpu().mutex);
  return reinterpret_cast<uintptr_t>(&gpu().streams.emplace_back());
}

void Launch(uintptr_t stream, std::function<void()> kernel) {
  Do([&] { StreamAt(stream).items.push_back({std::move(kernel), true}); });
}

void Finish(uintptr_t stream) {
  Do([&] { StreamAt(stream).allowed = StreamAt(stream).items.size(); });
}

void Fault() { gpu().faulted = true; }
void SetCapturing(bool capturing) { gpu().capturing = capturing; }
void RefusePinning() { gpu().pins = false; }
int StreamWrites() { return gpu().writes; }

}  // namespace bufsrv::test::simulated

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

CUresult cuInit(unsigned int) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return Give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return Give(text, "a simulated fault"); }
CUresult cuDeviceGetCount(int* count) { return Give(count, 1); }
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice) { return Give(uuid, CUuuid()); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Give(bytes, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice) { return Give(out, &gpu().context); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned int*, int* active) {
  return Give(active, 1);
}
CUresult cuCtxGetCurrent(CUcontext* out) { return Give(out, &gpu().context); }
CUresult cuCtxGetDevice(CUdevice* out) { return Give(out, 0); }
CUresult cuCtxPushCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return CUDA_ERROR_NOT_SUPPORTED; }  // a fence never waits
CUresult cuStreamGetCtx(CUstream, CUcontext* out) { return Give(out, &gpu().context); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
CUresult cuPointerGetAttributes(unsigned int, CUpointer_attribute*, void**, CUdeviceptr) {
  return CUDA_SUCCESS;
}

// The library only looks these up.
CUresult cuMemCreate(CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*,
                     unsigned long long) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuMemExportToShareableHandle(void*, CUmemGenericAllocationHandle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle*, void*,
                                        CUmemAllocationHandleType) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuMemAddressReserve(CUdeviceptr*, size_t, size_t, CUdeviceptr, unsigned long long) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuCtxRecordEvent(CUcontext, CUevent event) {
  return static_cast<CUresult>(Do([&] {
    event->marks.clear();
    for (const auto& stream : gpu().streams) {
      event->marks.emplace_back(&stream, stream.items.size());
    }
  }));
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr at, cuuint32_t value, unsigned int) {
  const auto write = [=] {
    ++gpu().writes;
    *reinterpret_cast<std::atomic<uint32_t>*>(at) = value;  // NOLINT(performance-no-int-to-ptr)
  };
  return static_cast<CUresult>(Do([&] { stream->items.push_back({write}); }));
}

cudaError_t __wrap_cudaGetLastError() { return cudaSuccess; }

cudaError_t __wrap_cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int) {
  return Do([&] { *event = &gpu().events.emplace_back(); });
}

cudaError_t __wrap_cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Do([&] { event->marks = {{stream, stream->items.size()}}; });
}

cudaError_t __wrap_cudaEventQuery(cudaEvent_t event) {
  return Query([&] { return Reached(event->marks); });
}

cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned int) {
  return Do([&] { *stream = &gpu().streams.emplace_back(); });
}

cudaError_t __wrap_cudaStreamQuery(cudaStream_t stream) {
  return Query([&] { return stream->done == stream->items.size(); });
}

cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int) {
  return Do([&] { stream->items.push_back({[] {}, false, event->marks}); });
}

cudaError_t __wrap_cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = gpu().capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t __wrap_cudaHostRegister(void*, size_t, unsigned int) {
  return gpu().pins ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t __wrap_cudaHostGetDevicePointer(void** on_gpu, void* on_host, unsigned int) {
  return Do([&] { *on_gpu = on_host; });
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
