#include "client/cpp/buffer/pinning.h"

#include "client/cpp/buffer/hold.h"
#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/fence.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {
namespace {

// Null unless the array lies in the daemon's host memory, by a hold of this process's that may be
// pinned.
std::shared_ptr<Region> HostRegionOf(const Array& array) {
  const Hold* const hold = OwnerOf(array)->hold();
  if (hold == nullptr || hold->birth.is_inherited() || array.device().is_gpu()) return nullptr;
  if (hold->is_protected) return nullptr;  // A GPU could write to it, whatever the mapping says.
  // Unpinning stalls a process as unmapping IPC memory does, and this one has been promised none.
  if (hold->session->connection().uses_vmm() && StreamsNamed() > 0) return nullptr;
  return hold->RegionFor(OwnerOf(array)->is_sealed);
}

void PinRegion(Region& region, int gpu) {
  region.Pin(gpu, Region::PinLimit::kQuarterOfHost);
  GuardExit();
}

}  // namespace

void PinForCopy(const Array& src, const Array& dst) {
  if (src.device().is_gpu() == dst.device().is_gpu()) return;
  const auto [host, gpu] = src.device().is_gpu() ? std::pair(&dst, &src) : std::pair(&src, &dst);
  const std::shared_ptr<Region> region = HostRegionOf(*host);
  if (region != nullptr && region->CountCrossing(host->nbytes())) {
    PinRegion(*region, gpu->device().index());
  }
}

void PinForFrame(const Array& frame) {
  constexpr int64_t kSmallest = 256 << 10;
  if (frame.device().is_gpu() || frame.nbytes() < kSmallest) return;
  const std::shared_ptr<Region> region = HostRegionOf(frame);
  const int gpu = region == nullptr || region->is_pinned() ? -1 : gpu::FirstInUse();
  if (gpu < 0 || !region->CountCrossing(frame.nbytes())) return;
  const auto pin = [gpu, weak = std::weak_ptr(region)] {
    UnlessExiting([&] {
      if (const std::shared_ptr<Region> kept = weak.lock()) PinRegion(*kept, gpu);
    });
  };
  StartThread(pin).IgnoreError();  // Unpinned memory is only slower.
}

void Pin(const Array& buffer, Device gpu) {
  if (const std::shared_ptr<Region> region = HostRegionOf(buffer)) PinRegion(*region, gpu.index());
}

}  // namespace bufsrv::internal
