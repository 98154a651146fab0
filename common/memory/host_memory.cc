#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "common/memory/access_faults.h"
#include "common/memory/cgroup.h"
#include "common/memory/cuda_driver.h"
#include "common/memory/memory.h"
#include "common/util/status.h"

namespace bufsrv {
namespace {

int64_t MachineBytes() {
  static constinit std::atomic<int64_t> known = 0;
  if (known == 0) {
    known = std::min(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), CgroupMemoryLimit());
  }
  return known;
}

constinit std::atomic<int64_t> pinned_bytes = 0;

class HostRegion final : public Region {
 public:
  // Maps `fd`. The region keeps `owned`, which is either that descriptor or none.
  static absl::StatusOr<std::unique_ptr<Region>> Map(int fd, int64_t bytes, Fd owned,
                                                     bool readonly = false) {
    RETURN_IF_ERROR(CheckRoomForMapping());
    void* data =
        mmap(nullptr, bytes, readonly ? PROT_READ : PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) return SystemError(errno, "mapping host memory");
    if (readonly) ExplainAccessFaults();
    return std::make_unique<HostRegion>(data, bytes, std::move(owned), readonly);
  }

  HostRegion(void* data, int64_t bytes, Fd fd, bool readonly)
      : data_(data), bytes_(bytes), fd_(std::move(fd)), readonly_(readonly) {}
  ~HostRegion() override {
    if (is_pinned()) {
      if (const auto scope = gpu::Scope::Enter(pinned_by_); scope.ok()) {
        gpu::Check(cudaHostUnregister(data_), "").IgnoreError();
      }
      pinned_bytes -= bytes_;
    }
    munmap(data_, bytes_);
  }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }
  int descriptor() const override { return fd_.get(); }

  absl::Status Protect() override {
    ExplainAccessFaults();
    if (mprotect(data_, bytes_, PROT_READ) == 0) return absl::OkStatus();
    return SystemError(errno, "making host memory read-only");
  }

  bool CountCrossing(int64_t bytes) override {
    // Pinning takes every page, and about as long as one crossing of them all.
    return bytes >= bytes_ / 8 && ++crossings_ == 2;
  }

  void Pin(int gpu, PinLimit limit) override {
    if (was_tried_.exchange(true)) return;
    const auto scope = gpu::Scope::Enter(gpu);
    const bool has_room =
        (pinned_bytes += bytes_) <= MachineBytes() / 4 || limit == PinLimit::kNone;
    const unsigned int flags =
        cudaHostRegisterPortable | (readonly_ ? cudaHostRegisterReadOnly : 0);
    if (has_room && scope.ok() && gpu::Check(cudaHostRegister(data_, bytes_, flags), "").ok()) {
      pinned_by_ = gpu;
    } else {
      pinned_bytes -= bytes_;
    }
  }

  bool is_pinned() const override { return pinned_by_ >= 0; }

 private:
  void* const data_;
  const int64_t bytes_;
  const Fd fd_;
  const bool readonly_;  // from the start
  std::atomic<int64_t> crossings_ = 0;
  std::atomic<bool> was_tried_ = false;
  std::atomic<int> pinned_by_ = -1;  // a GPU
};

// Maps addresses that have no memory behind them.
void* MapNothing(void* at, int64_t bytes, int flags) {
  const Fd name(memfd_create(kAsleepFileName, MFD_CLOEXEC));
  if (!name.valid()) flags |= MAP_ANONYMOUS;
  return mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE | flags, name.get(), 0);
}

class HostRange final : public Window {
 public:
  HostRange(void* data, int64_t bytes) : data_(static_cast<std::byte*>(data)), bytes_(bytes) {}
  ~HostRange() override { munmap(data_, bytes_); }

  std::byte* data() const override { return data_; }

  absl::Status Show(const Fd& descriptor, int64_t bytes) override {
    if (mmap(data_, bytes, PROT_READ, MAP_SHARED | MAP_FIXED, descriptor.get(), 0) == MAP_FAILED) {
      return SystemError(errno, "mapping host memory");
    }
    if (bytes < bytes_) MapNothing(data_ + bytes, bytes_ - bytes, MAP_FIXED);
    return absl::OkStatus();
  }

  void Clear() override { MapNothing(data_, bytes_, MAP_FIXED); }

 private:
  std::byte* const data_;
  const int64_t bytes_;
};

class HostSource final : public MemorySource {
 public:
  absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) override {
    Fd fd(memfd_create(kMemoryFileName, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    const int number = fd.get();
    // Sealed, so that no client can shrink the file under the others' mappings.
    if (!fd.valid() || ftruncate(number, bytes) != 0 ||
        fcntl(number, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      return SystemError(errno, "making host memory");
    }
    return HostRegion::Map(number, bytes, std::move(fd));
  }

  int64_t TotalBytes() override { return MachineBytes(); }

  // Pages are taken when first touched, so only the limit can refuse a request.
  int64_t FreeBytes() override { return MachineBytes(); }
};

}  // namespace

std::unique_ptr<MemorySource> HostMemory() { return std::make_unique<HostSource>(); }

absl::StatusOr<std::unique_ptr<Window>> HostWindow(int64_t bytes) {
  RETURN_IF_ERROR(CheckRoomForMapping());
  ExplainAccessFaults();
  void* const data = MapNothing(nullptr, bytes, 0);
  if (data == MAP_FAILED) return SystemError(errno, "reserving addresses");
  return std::make_unique<HostRange>(data, bytes);
}

absl::StatusOr<std::unique_ptr<Region>> AdoptHostMemory(Fd descriptor, int64_t bytes) {
  const int number = descriptor.get();
  return HostRegion::Map(number, bytes, std::move(descriptor));
}

absl::StatusOr<std::unique_ptr<Region>> MapHostMemory(const Fd& descriptor, int64_t bytes,
                                                      bool readonly) {
  return HostRegion::Map(descriptor.get(), bytes, Fd(), readonly);
}

}  // namespace bufsrv
