// Loads the CUDA driver at run time. Nothing links libcuda, so one build runs with or without a
// driver.
#ifndef BUFSRV_COMMON_MEMORY_DRIVER_LIBRARY_H_
#define BUFSRV_COMMON_MEMORY_DRIVER_LIBRARY_H_

#include <cuda.h>

#include <string>

#include "absl/status/status.h"

namespace bufsrv::gpu {

// The driver calls that the runtime API has no equal for.
struct Driver {
  decltype(&cuInit) init;
  decltype(&cuGetErrorString) get_error_string;
  decltype(&cuDeviceGetCount) device_get_count;
  decltype(&cuDeviceGetUuid) device_get_uuid;
  decltype(&cuDeviceCanAccessPeer) device_can_access_peer;
  decltype(&cuDeviceTotalMem) device_total_mem;
  decltype(&cuDevicePrimaryCtxRetain) primary_retain;
  decltype(&cuDevicePrimaryCtxGetState) primary_get_state;
  decltype(&cuCtxGetCurrent) ctx_get_current;
  decltype(&cuCtxGetDevice) ctx_get_device;
  decltype(&cuCtxPushCurrent) ctx_push;
  decltype(&cuCtxPopCurrent) ctx_pop;
  decltype(&cuCtxRecordEvent) ctx_record_event;  // null before driver 555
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
  decltype(&cuDeviceGetAttribute) device_get_attribute;
  decltype(&cuPointerGetAttributes) pointer_get_attributes;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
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
