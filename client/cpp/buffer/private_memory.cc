#include "client/cpp/buffer/private_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "common/core/bundle_table.h"
#include "common/memory/cuda_driver.h"
#include "kernels/gpu/lane.h"

namespace bufsrv::internal {
namespace {

absl::StatusOr<std::shared_ptr<void>> OnHost(int64_t bytes) {
  // With small pages, first touching a large array takes longer than copying it.
  constexpr int64_t kHugePage = 2 << 20;
  const bool is_large = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (const int error = posix_memalign(&data, is_large ? kHugePage : kBufferAlignment, bytes)) {
    return SystemError(error, "making a private copy");
  }
  if (is_large) madvise(data, bytes, MADV_HUGEPAGE);
  return std::shared_ptr<void>(data, std::free);
}

// Not cudaMalloc, since cudaFree waits for running kernels and meanwhile blocks launches.
absl::StatusOr<std::shared_ptr<void>> OnGpu(int64_t bytes, Device device) {
  using kernels::Lane;
  // Enough for a replica's batches, each of which would otherwise wait for the driver to map it.
  static constinit kernels::MemoryPool pool("memory for a private copy", 256 << 20);
  void* data = nullptr;
  RETURN_IF_ERROR(Lane::Run(device.index(), [&](Lane& lane) {
    ASSIGN_OR_RETURN(kernels::Scratch taken, pool.Allocate(lane.queue(), bytes));
    data = taken.release();
    return absl::OkStatus();
  }));
  GuardExit();
  std::shared_ptr<void> memory(data, [device](void* gone) {
    const auto free = [&](Lane& lane) {
      return gpu::Check(cudaFreeAsync(gone, lane.queue().stream), "");
    };
    Lane::Run(device.index(), free).IgnoreError();
  });
  return std::shared_ptr<void>(
      data, [device, memory = std::move(memory), birth = Birth()](void* /*data*/) mutable {
        if (birth.is_inherited()) return Abandon(std::move(memory));
        CompletionQueue::Get().deferred().DropAfterWork(std::move(memory), device, {});
      });
}

}  // namespace

absl::StatusOr<Array> AllocatePrivate(absl::Span<const int64_t> shape, DType dtype, Device device) {
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, shape));
  const int64_t bytes = std::max<int64_t>(layout.nbytes(), 1);
  ASSIGN_OR_RETURN(const std::shared_ptr<void> memory,
                   device.is_gpu() ? OnGpu(bytes, device) : OnHost(bytes));
  return Array::Wrap(memory.get(), std::move(layout), device, memory);
}

absl::StatusOr<std::string> ReadBytes(const kernels::Operand& array) {
  ASSIGN_OR_RETURN(const Layout layout,
                   Layout::Contiguous(array.layout.dtype(), array.layout.shape()));
  std::string bytes(layout.nbytes(), '\0');
  RETURN_IF_ERROR(kernels::Copy(
      array, {reinterpret_cast<std::byte*>(bytes.data()), layout, Device::Cpu()}, {}));
  return bytes;
}

}  // namespace bufsrv::internal
