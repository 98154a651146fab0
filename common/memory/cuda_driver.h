// Loads the CUDA driver at run time; every driver call goes through here. Nothing links libcuda, so
// one build runs with or without a driver.
#ifndef BUFSRV_COMMON_MEMORY_CUDA_DRIVER_H_
#define BUFSRV_COMMON_MEMORY_CUDA_DRIVER_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "bufsrv/device.h"

namespace bufsrv::gpu {

// The driver calls that the runtime API has no equal for.
struct Driver {
  decltype(&cuInit) init;
  decltype(&cuGetErrorString) get_error_string;
  decltype(&cuDeviceGetCount) device_get_count;
  decltype(&cuDeviceGetUuid) device_get_uuid;
  decltype(&cuDeviceTotalMem) device_total_mem;
  decltype(&cuDevicePrimaryCtxRetain) primary_retain;
  decltype(&cuDevicePrimaryCtxGetState) primary_get_state;
  decltype(&cuCtxGetCurrent) ctx_get_current;
  decltype(&cuCtxGetDevice) ctx_get_device;
  decltype(&cuCtxPushCurrent) ctx_push;
  decltype(&cuCtxPopCurrent) ctx_pop;
  decltype(&cuCtxRecordEvent) ctx_record_event;
  decltype(&cuCtxSynchronize) ctx_synchronize;
  decltype(&cuStreamGetCtx) stream_get_ctx;
  decltype(&cuStreamWriteValue32) stream_write_value;
  decltype(&cuMemCreate) mem_create;
  decltype(&cuMemRelease) mem_release;
  decltype(&cuMemExportToShareableHandle) mem_export;
  decltype(&cuMemImportFromShareableHandle) mem_import;
  decltype(&cuMemAddressReserve) mem_reserve;
  decltype(&cuMemAddressFree) mem_free_address;
  decltype(&cuMemMap) mem_map;
  decltype(&cuMemUnmap) mem_unmap;
  decltype(&cuMemSetAccess) mem_set_access;
  decltype(&cuPointerGetAttributes) pointer_get_attributes;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
};

// The driver's entry points. Call it only after Active() or CheckIndex() has succeeded.
const Driver& driver();

// Whether anything in this process has initialized CUDA. Does not initialize it.
bool Active();
// Whether nothing has ever done so. Unlike !Active(), it stays false while CUDA goes down.
bool NeverStarted();

// The next four initialize the driver, but make no context. Count() is 0 if there is no working
// driver, or CUDA was started before a fork. CheckIndex() and IndexOf() give Unavailable for a GPU
// that this process does not see.
int Count();
absl::Status CheckIndex(int index);
std::string Uuid(int index);  // as nvidia-smi prints it: "GPU-xxxxxxxx-xxxx-..."
absl::StatusOr<int> IndexOf(const std::string& uuid);
// Returns the GPU that `pointer` is on. InvalidArgument unless it is device memory.
absl::StatusOr<int> IndexOf(const void* pointer);

// Whether `pointer` is page-locked host memory.
bool IsPinned(const void* pointer);

// Returns the GPU's primary context. Makes it on first use, and keeps it for the life of the
// process.
absl::StatusOr<CUcontext> PrimaryContext(int index);
bool HasPrimaryContext(int index);
// The first GPU that has one, or -1. Does not initialize CUDA.
int FirstInUse();

// Turn a CUDA result into a status whose message starts with `what`: ResourceExhausted for a lack
// of memory, and Unavailable for any other failure.
absl::Status Check(CUresult result, absl::string_view what);
absl::Status Check(cudaError_t result, absl::string_view what);
// Whether Check() gave this status for a context that has failed, so that none of its work is
// running or ever will. Any other failure says nothing about that work.
bool IsContextFailure(const absl::Status& status);

// Makes a context current, and puts the caller's back afterwards. Meanwhile the thread is in the
// relaxed capture mode, so that our calls do not break a graph capture.
class Scope {
 public:
  static absl::StatusOr<Scope> Enter(int index);
  static absl::StatusOr<Scope> Enter(CUcontext context);
  Scope(Scope&& other) noexcept;
  Scope& operator=(Scope&&) = delete;
  ~Scope();

 private:
  Scope() = default;

  bool entered_ = true;
  bool pushed_ = false;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// The context whose work `stream` names, when it is used with memory on GPU `index`.
absl::StatusOr<CUcontext> ContextOf(cudaStream_t stream, int index);

inline cudaStream_t AsStream(uintptr_t handle) {
  return reinterpret_cast<cudaStream_t>(handle);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace bufsrv::gpu

#endif  // BUFSRV_COMMON_MEMORY_CUDA_DRIVER_H_
