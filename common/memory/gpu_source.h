#ifndef BUFSRV_COMMON_MEMORY_GPU_SOURCE_H_
#define BUFSRV_COMMON_MEMORY_GPU_SOURCE_H_

#include "common/memory/cuda_driver.h"
#include "common/memory/memory.h"

namespace bufsrv {

// What the sources of IPC and VMM memory share: the size of their GPU.
class GpuSource : public MemorySource {
 public:
  explicit GpuSource(int index) : index_(index) {}

  int64_t TotalBytes() final {
    size_t total = 0;
    gpu::driver().device_total_mem(&total, index_);
    return static_cast<int64_t>(total);
  }

  int64_t FreeBytes() final {
    size_t free = 0;
    size_t total = 0;
    if (const auto scope = gpu::Scope::Enter(index_); scope.ok()) cudaMemGetInfo(&free, &total);
    return static_cast<int64_t>(free);
  }

 protected:
  int index() const { return index_; }

 private:
  const int index_;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_MEMORY_GPU_SOURCE_H_
