#include "common/memory/cuda_streams.h"

#include "common/util/status.h"

namespace bufsrv::gpu {

absl::StatusOr<CUcontext> ContextOf(cudaStream_t stream, int index) {
  RETURN_IF_ERROR(CheckIndex(index));
  CUcontext context = nullptr;
  if (IsDefault(stream)) {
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
