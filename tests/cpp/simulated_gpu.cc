// Built as libcuda.so.1. The linker's --wrap sends the test's runtime calls here too.
#include "tests/cpp/simulated_gpu.h"

#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

// How far some streams must get.
using Marks = std::vector<std::pair<const CUstream_st*, size_t>>;

struct CUctx_st {
  std::atomic<cudaError_t> error = cudaSuccess;  // what every call gives
};

struct CUstream_st {
  struct Item {
    std::function<void()> run;
    bool is_kernel = false;
    Marks after = {};
  };

  CUctx_st* context;
  std::vector<Item> items = {};
  size_t done = 0;
  size_t allowed = 0;  // kernels before this may run
};
struct CUevent_st {
  Marks marks;
};

namespace {

struct Gpu {
  std::mutex mutex;
  std::deque<CUstream_st> streams;
  std::deque<CUevent_st> events;
  std::array<CUctx_st, 2> contexts;
  std::atomic<bool> capturing = false;
  std::atomic<bool> pins = true;
  std::atomic<int> writes = 0;
};

Gpu& gpu() {
  static auto* const instance = new Gpu;
  return *instance;
}

std::atomic<bool> second_is_active = false;
thread_local int pinnings = 0;
// Trivial, so that it still works during exit().
thread_local std::array<CUctx_st*, 8> pushed;
thread_local size_t depth = 0;

CUctx_st* Current() { return depth == 0 ? gpu().contexts.data() : pushed[depth - 1]; }

bool Reached(const Marks& marks) {
  return std::ranges::all_of(marks,
                             [](const auto& mark) { return mark.first->done >= mark.second; });
}

// Makes a change, then runs whatever can run.
template <typename Change>
cudaError_t Do(Change change) {
  const std::scoped_lock lock(gpu().mutex);
  if (const cudaError_t error = Current()->error) return error;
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

uintptr_t NewStream(int index) {
  const std::scoped_lock lock(gpu().mutex);
  return reinterpret_cast<uintptr_t>(
      &gpu().streams.emplace_back(CUstream_st{&gpu().contexts[index]}));
}

void Launch(uintptr_t stream, std::function<void()> kernel) {
  Do([&] { StreamAt(stream).items.push_back({std::move(kernel), true}); });
}

void Finish(uintptr_t stream) {
  pushed[depth++] = StreamAt(stream).context;
  Do([&] { StreamAt(stream).allowed = StreamAt(stream).items.size(); });
  --depth;
}

void Fault() { gpu().contexts[0].error = cudaErrorIllegalAddress; }
void SetRefusing(bool refusing) {
  gpu().contexts[0].error = refusing ? cudaErrorOperatingSystem : cudaSuccess;
}
void AddGpu() { second_is_active = true; }
int PinningsOnThisThread() { return pinnings; }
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
CUresult cuDeviceGetCount(int* count) { return Give(count, 2); }
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice) { return Give(uuid, CUuuid()); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Give(bytes, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice index) {
  return Give(out, &gpu().contexts[index]);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned int*, int* active) {
  return Give(active, index == 0 || second_is_active ? 1 : 0);
}
CUresult cuCtxGetCurrent(CUcontext* out) { return Give(out, Current()); }
CUresult cuCtxGetDevice(CUdevice* out) { return Give(out, Current() - gpu().contexts.data()); }
CUresult cuCtxPushCurrent(CUcontext context) {
  pushed[depth++] = context;
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  --depth;
  return CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() { return CUDA_ERROR_NOT_SUPPORTED; }  // a fence never waits
CUresult cuStreamGetCtx(CUstream stream, CUcontext* out) { return Give(out, stream->context); }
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

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return static_cast<CUresult>(Do([&] {
    event->marks.clear();
    for (const auto& stream : gpu().streams) {
      if (stream.context == context) event->marks.emplace_back(&stream, stream.items.size());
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
  return Do([&] { *stream = &gpu().streams.emplace_back(CUstream_st{Current()}); });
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
  ++pinnings;
  return gpu().pins ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t __wrap_cudaHostGetDevicePointer(void** on_gpu, void* on_host, unsigned int) {
  return Do([&] { *on_gpu = on_host; });
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
