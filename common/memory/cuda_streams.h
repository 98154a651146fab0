// What the handle in a Stream stands for.
#ifndef BUFSRV_COMMON_MEMORY_CUDA_STREAMS_H_
#define BUFSRV_COMMON_MEMORY_CUDA_STREAMS_H_

#include <cstdint>

#include "common/memory/cuda_driver.h"

namespace bufsrv::gpu {

// Every GPU's default stream has the same handle. So a handle may carry a tag that says whose is
// meant: this bit, and the GPU's index in the second byte. bufsrv/_streams.py adds it.
inline constexpr uintptr_t kStreamTag = uintptr_t{1} << 62;

// The GPU in the handle's tag, or -1 if it has none.
constexpr int TaggedGpu(uintptr_t handle) {
  return handle >> 16 == kStreamTag >> 16 ? static_cast<int>(handle >> 8 & 0xff) : -1;
}

inline cudaStream_t AsStream(uintptr_t handle) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<cudaStream_t>(TaggedGpu(handle) >= 0 ? handle & 0xff : handle);
}

inline bool IsDefault(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

// False if the handle is tagged as the default stream of another GPU than `device`. Then work on
// that device cannot be queued on it, and has to wait for it instead.
constexpr bool MayQueueOn(uintptr_t handle, Device device) {
  return TaggedGpu(handle) < 0 || TaggedGpu(handle) == device.index();
}

// The context whose work `stream` names, when it is used with memory on GPU `index`.
absl::StatusOr<CUcontext> ContextOf(cudaStream_t stream, int index);

}  // namespace bufsrv::gpu

#endif  // BUFSRV_COMMON_MEMORY_CUDA_STREAMS_H_
