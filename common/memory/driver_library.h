// Loads the CUDA driver at run time. Nothing links libcuda, so one build runs with or without a
// driver.
#ifndef BUFSRV_COMMON_MEMORY_DRIVER_LIBRARY_H_
#define BUFSRV_COMMON_MEMORY_DRIVER_LIBRARY_H_

#include <cuda.h>

#include <string>

#include "absl/status/status.h"

namespace bufsrv::gpu {

// The driver calls that the runtime API has no equal for, each with its member of Driver.
#define BUFSRV_DRIVER_CALLS(X)                                           \
  X(init, cuInit)                                                        \
  X(get_error_string, cuGetErrorString)                                  \
  X(device_get_count, cuDeviceGetCount)                                  \
  X(device_get_uuid, cuDeviceGetUuid_v2) /* tells MIG instances apart */ \
  X(device_can_access_peer, cuDeviceCanAccessPeer)                       \
  X(device_get_attribute, cuDeviceGetAttribute)                          \
  X(device_total_mem, cuDeviceTotalMem)                                  \
  X(primary_retain, cuDevicePrimaryCtxRetain)                            \
  X(primary_get_state, cuDevicePrimaryCtxGetState)                       \
  X(ctx_get_current, cuCtxGetCurrent)                                    \
  X(ctx_get_device, cuCtxGetDevice)                                      \
  X(ctx_push, cuCtxPushCurrent)                                          \
  X(ctx_pop, cuCtxPopCurrent)                                            \
  X(ctx_synchronize, cuCtxSynchronize)                                   \
  X(stream_get_ctx, cuStreamGetCtx)                                      \
  X(stream_write_value, cuStreamWriteValue32)                            \
  X(mem_create, cuMemCreate)                                             \
  X(mem_release, cuMemRelease)                                           \
  X(mem_export, cuMemExportToShareableHandle)                            \
  X(mem_import, cuMemImportFromShareableHandle)                          \
  X(mem_reserve, cuMemAddressReserve)                                    \
  X(mem_free_address, cuMemAddressFree)                                  \
  X(mem_map, cuMemMap)                                                   \
  X(mem_unmap, cuMemUnmap)                                               \
  X(mem_set_access, cuMemSetAccess)                                      \
  X(pointer_get_attributes, cuPointerGetAttributes)                      \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode)

struct Driver {
#define BUFSRV_DECLARE(member, function) decltype(&(function)) member;  // NOLINT: it is a name
  BUFSRV_DRIVER_CALLS(BUFSRV_DECLARE)
#undef BUFSRV_DECLARE
  decltype(&cuCtxRecordEvent) ctx_record_event;  // null before driver 555
};

struct DriverLibrary {
  // Whether there is one. If so it has the calls about contexts, however old it is.
  bool is_installed = false;
  // OK if this build can use it. Otherwise Unavailable, with the reason.
  absl::Status usable;
  int version = 0;  // of CUDA, as CUDA_VERSION counts
  Driver calls = {};

  std::string VersionText() const;  // as "12.4"
  // Says which CUDA the driver has, and which this build needs.
  std::string DescribeVersions() const;
};

// Loads the library on first use. It does not initialize CUDA.
const DriverLibrary& LoadedDriver();

}  // namespace bufsrv::gpu

#endif  // BUFSRV_COMMON_MEMORY_DRIVER_LIBRARY_H_
