#include "common/memory/cuda_driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "common/util/fork.h"
#include "common/util/status.h"
#include "common/util/text.h"

// cuda.h renames a function to its current version with a macro; this spells the new name.
#define BUFSRV_QUOTED(name) #name
#define BUFSRV_SYMBOL(name) BUFSRV_QUOTED(name)

namespace bufsrv::gpu {
namespace {

constexpr int kMaxGpus = 64;

absl::StatusOr<Driver> Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Unavailable("no NVIDIA driver is installed");
  bool complete = true;
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    complete = complete && function != nullptr;
  };
  Driver d = {};
  decltype(&cuDriverGetVersion) get_version = nullptr;
  find(get_version, BUFSRV_SYMBOL(cuDriverGetVersion));
  find(d.init, BUFSRV_SYMBOL(cuInit));
  find(d.get_error_string, BUFSRV_SYMBOL(cuGetErrorString));
  find(d.device_get_count, BUFSRV_SYMBOL(cuDeviceGetCount));
  find(d.device_get_uuid, "cuDeviceGetUuid_v2");  // tells MIG instances apart
  find(d.device_total_mem, BUFSRV_SYMBOL(cuDeviceTotalMem));
  find(d.primary_retain, BUFSRV_SYMBOL(cuDevicePrimaryCtxRetain));
  find(d.primary_get_state, BUFSRV_SYMBOL(cuDevicePrimaryCtxGetState));
  find(d.ctx_get_current, BUFSRV_SYMBOL(cuCtxGetCurrent));
  find(d.ctx_get_device, BUFSRV_SYMBOL(cuCtxGetDevice));
  find(d.ctx_push, BUFSRV_SYMBOL(cuCtxPushCurrent));
  find(d.ctx_pop, BUFSRV_SYMBOL(cuCtxPopCurrent));
  find(d.ctx_record_event, BUFSRV_SYMBOL(cuCtxRecordEvent));
  find(d.ctx_synchronize, BUFSRV_SYMBOL(cuCtxSynchronize));
  find(d.stream_get_ctx, BUFSRV_SYMBOL(cuStreamGetCtx));
  find(d.stream_write_value, BUFSRV_SYMBOL(cuStreamWriteValue32));
  find(d.mem_create, BUFSRV_SYMBOL(cuMemCreate));
  find(d.mem_release, BUFSRV_SYMBOL(cuMemRelease));
  find(d.mem_export, BUFSRV_SYMBOL(cuMemExportToShareableHandle));
  find(d.mem_import, BUFSRV_SYMBOL(cuMemImportFromShareableHandle));
  find(d.mem_reserve, BUFSRV_SYMBOL(cuMemAddressReserve));
  find(d.mem_free_address, BUFSRV_SYMBOL(cuMemAddressFree));
  find(d.mem_map, BUFSRV_SYMBOL(cuMemMap));
  find(d.mem_unmap, BUFSRV_SYMBOL(cuMemUnmap));
  find(d.mem_set_access, BUFSRV_SYMBOL(cuMemSetAccess));
  find(d.pointer_get_attributes, BUFSRV_SYMBOL(cuPointerGetAttributes));
  find(d.exchange_capture_mode, BUFSRV_SYMBOL(cuThreadExchangeStreamCaptureMode));
  int version = 0;
  if (!complete || get_version(&version) != CUDA_SUCCESS || version / 1000 < CUDA_VERSION / 1000) {
    return Unavailable("the NVIDIA driver is too old for this build, which is for CUDA ",
                       CUDA_VERSION / 1000, ".", CUDA_VERSION % 1000 / 10);
  }
  return d;
}

// It takes no lock, which a fork could leave locked. Threads that race load the same.
const absl::StatusOr<Driver>& Loaded() {
  static constinit std::atomic<const absl::StatusOr<Driver>*> loaded = nullptr;
  const absl::StatusOr<Driver>* known = loaded.load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  const auto* const fresh = new absl::StatusOr<Driver>(Load());
  if (loaded.compare_exchange_strong(known, fresh)) return *fresh;
  delete fresh;
  return *known;
}

// The Generation() in which we have started CUDA, or -1.
constinit std::atomic<int64_t> started_in = -1;

bool ParentHasStarted() { return started_in >= 0 && started_in != Generation(); }

absl::Status StartedBeforeFork() {
  return Unavailable(
      "CUDA was started before this process was forked, and does not survive a fork; start the"
      " process with 'spawn' or 'forkserver'");
}

// Gives the number of GPUs.
absl::StatusOr<int> Initialize() {
  RETURN_IF_ERROR(Loaded().status());
  if (ParentHasStarted()) return StartedBeforeFork();
  started_in = Generation();
  const CUresult result = driver().init(0);
  if (result != CUDA_SUCCESS) started_in = -1;
  // The driver's answer if something else in the parent had started it.
  if (result == CUDA_ERROR_NOT_INITIALIZED) return StartedBeforeFork();
  RETURN_IF_ERROR(Check(result, "starting CUDA"));
  int found = 0;
  RETURN_IF_ERROR(Check(driver().device_get_count(&found), "counting GPUs"));
  return std::min(found, kMaxGpus);
}

const absl::StatusOr<int>& Initialized() {
  struct Start {
    std::once_flag once;
    absl::StatusOr<int> count;
  };
  Start& start = OnePerProcess<Start>();
  std::call_once(start.once, [&] { start.count = Initialize(); });
  return start.count;
}

constexpr absl::string_view kContextFailure = "bufsrv/context-failure";

// The runtime and the driver give each of these errors the same number.
absl::Status Failure(int error, absl::string_view what, const char* reason) {
  constexpr std::array kEndAContext = {CUDA_ERROR_ECC_UNCORRECTABLE,
                                       CUDA_ERROR_NVLINK_UNCORRECTABLE,
                                       CUDA_ERROR_CONTAINED,
                                       CUDA_ERROR_ILLEGAL_ADDRESS,
                                       CUDA_ERROR_LAUNCH_TIMEOUT,
                                       CUDA_ERROR_CONTEXT_IS_DESTROYED,
                                       CUDA_ERROR_ASSERT,
                                       CUDA_ERROR_HARDWARE_STACK_ERROR,
                                       CUDA_ERROR_ILLEGAL_INSTRUCTION,
                                       CUDA_ERROR_MISALIGNED_ADDRESS,
                                       CUDA_ERROR_INVALID_ADDRESS_SPACE,
                                       CUDA_ERROR_INVALID_PC,
                                       CUDA_ERROR_LAUNCH_FAILED,
                                       CUDA_ERROR_TENSOR_MEMORY_LEAK,
                                       CUDA_ERROR_MPS_CLIENT_TERMINATED,
                                       CUDA_ERROR_EXTERNAL_DEVICE};
  absl::Status status(error == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                                        : absl::StatusCode::kUnavailable,
                      absl::StrCat(what, ": ", reason));
  if (std::ranges::count(kEndAContext, error) > 0) status.SetPayload(kContextFailure, {});
  return status;
}

// The pointer's CUmemorytype, or 0 if CUDA does not know it; and its GPU.
std::pair<unsigned int, int> Identify(const void* pointer) {
  unsigned int type = 0;
  int index = -1;
  std::array keys = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 2> values = {&type, &index};
  if (Active()) {
    driver().pointer_get_attributes(keys.size(), keys.data(), values.data(),
                                    reinterpret_cast<CUdeviceptr>(pointer));
  }
  return {type, index};
}

}  // namespace

const Driver& driver() { return *Loaded(); }

bool Active() {
  CUcontext context = nullptr;
  return Loaded().ok() && !ParentHasStarted() && driver().ctx_get_current(&context) == CUDA_SUCCESS;
}

bool NeverStarted() {
  CUcontext context = nullptr;
  return !Loaded().ok() || ParentHasStarted() ||
         driver().ctx_get_current(&context) == CUDA_ERROR_NOT_INITIALIZED;
}

int Count() { return Initialized().value_or(0); }

absl::Status CheckIndex(int index) {
  if (index >= 0 && index < Count()) return absl::OkStatus();
  if (!Initialized().ok()) {
    return Unavailable("there is no GPU ", index, " (", Initialized().status().message(),
                       "); use the device 'cpu' for host memory");
  }
  return Unavailable("there is no GPU ", index, ": this process sees ", Count(),
                     "; check CUDA_VISIBLE_DEVICES");
}

std::string Uuid(int index) {
  static const auto* const uuids = [] {
    auto* all = new std::array<std::string, kMaxGpus>;
    for (int i = 0; i < Count(); ++i) {
      CUuuid uuid = {};
      driver().device_get_uuid(&uuid, i);
      std::string hex = absl::BytesToHexString({uuid.bytes, sizeof uuid.bytes});
      for (const int dash : {20, 16, 12, 8}) hex.insert(hex.begin() + dash, '-');
      (*all)[i] = "GPU-" + hex;
    }
    return all;
  }();
  return (*uuids)[index];
}

absl::StatusOr<int> IndexOf(const std::string& uuid) {
  for (int index = 0; index < Count(); ++index) {
    if (Uuid(index) == uuid) return index;
  }
  if (Initialized().status() == StartedBeforeFork()) return StartedBeforeFork();
  return Unavailable(Quote(uuid), " is not among the ", Count(),
                     " GPUs that this process sees; check CUDA_VISIBLE_DEVICES");
}

absl::StatusOr<int> IndexOf(const void* pointer) {
  const auto [type, index] = Identify(pointer);
  if (type != CU_MEMORYTYPE_DEVICE || index < 0) {
    if (Generation() > 0 && Initialized().status() == StartedBeforeFork()) {
      return StartedBeforeFork();
    }
    return Invalid("the pointer 0x", absl::Hex(pointer), " is not device memory");
  }
  return index;
}

bool IsPinned(const void* pointer) { return Identify(pointer).first == CU_MEMORYTYPE_HOST; }

absl::StatusOr<CUcontext> PrimaryContext(int index) {
  RETURN_IF_ERROR(CheckIndex(index));
  static std::array<std::atomic<CUcontext>, kMaxGpus> contexts;
  CUcontext context = contexts[index].load();
  if (context == nullptr) {
    // Threads that race get the same context; it is never released, so the count does not matter.
    RETURN_IF_ERROR(Check(driver().primary_retain(&context, index), "making a CUDA context"));
    contexts[index].store(context);
  }
  return context;
}

bool HasPrimaryContext(int index) {
  unsigned int flags = 0;
  int active = 0;
  return driver().primary_get_state(index, &flags, &active) == CUDA_SUCCESS && active != 0;
}

int FirstInUse() {
  for (int index = 0; Active() && index < Count(); ++index) {
    if (HasPrimaryContext(index)) return index;
  }
  return -1;
}

absl::Status Check(CUresult result, absl::string_view what) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* reason = nullptr;
  driver().get_error_string(result, &reason);
  return Failure(result, what, reason != nullptr ? reason : "unknown CUDA error");
}

absl::Status Check(cudaError_t result, absl::string_view what) {
  if (result == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the program's next launch check would report our failure as its own.
  return Failure(result, what, cudaGetErrorString(result));
}

bool IsContextFailure(const absl::Status& status) {
  return status.GetPayload(kContextFailure).has_value();
}

absl::StatusOr<Scope> Scope::Enter(int index) {
  ASSIGN_OR_RETURN(CUcontext context, PrimaryContext(index));
  return Enter(context);
}

absl::StatusOr<Scope> Scope::Enter(CUcontext context) {
  CUcontext current = nullptr;
  RETURN_IF_ERROR(Check(driver().ctx_get_current(&current), "reading the CUDA context"));
  if (current != context) {
    RETURN_IF_ERROR(Check(driver().ctx_push(context), "entering a CUDA context"));
  }
  Scope scope;
  scope.pushed_ = current != context;
  driver().exchange_capture_mode(&scope.capture_mode_);
  return scope;
}

Scope::Scope(Scope&& other) noexcept
    : entered_(std::exchange(other.entered_, false)),
      pushed_(other.pushed_),
      capture_mode_(other.capture_mode_) {}

Scope::~Scope() {
  if (!entered_) return;
  driver().exchange_capture_mode(&capture_mode_);
  if (pushed_) driver().ctx_pop(nullptr);
}

absl::StatusOr<CUcontext> ContextOf(cudaStream_t stream, int index) {
  RETURN_IF_ERROR(CheckIndex(index));
  CUcontext context = nullptr;
  if (stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread) {
    // A default stream belongs to whichever context is current.
    CUdevice current = -1;
    if (driver().ctx_get_device(&current) != CUDA_SUCCESS || current != index) {
      return PrimaryContext(index);
    }
    driver().ctx_get_current(&context);
    return context;
  }
  // The driver dereferences a handle, so catch the likely mistake: a small number.
  if (reinterpret_cast<uintptr_t>(stream) >= 0x10000) {
    absl::Status status = Check(driver().stream_get_ctx(stream, &context), "using a stream");
    if (status.ok()) return context;
    if (IsContextFailure(status)) return status;
  }
  return Invalid(reinterpret_cast<uintptr_t>(stream), " is not the handle of a CUDA stream");
}

}  // namespace bufsrv::gpu
