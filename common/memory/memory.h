// The seam between bufsrv's rules and the kinds of shared memory: cudaMalloc with an IPC handle, a
// sealed memfd, and a GPU's VMM allocation with a descriptor.
#ifndef BUFSRV_COMMON_MEMORY_MEMORY_H_
#define BUFSRV_COMMON_MEMORY_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "bufsrv/device.h"
#include "common/util/fd.h"

namespace bufsrv {

// Shared memory, mapped in this process until the Region is destroyed. Destroying one on a GPU
// may wait for the process's running kernels.
class Region {
 public:
  virtual ~Region() = default;

  // Comes before data(), for a region that was adopted. Thread-safe.
  virtual absl::Status EnsureMapped() { return absl::OkStatus(); }
  virtual std::byte* data() const = 0;
  // What another process needs to map it. Each kind of memory has one of the two.
  virtual std::string ipc_handle() const { return {}; }
  virtual int descriptor() const { return -1; }
};

// Where the daemon gets one device's memory. Thread-safe. Tests wrap it to inject faults.
class MemorySource {
 public:
  virtual ~MemorySource() = default;

  // ResourceExhausted if there is no room.
  virtual absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) = 0;
  // The same, for memory that lives for as long as any process has its descriptor.
  virtual absl::StatusOr<std::unique_ptr<Region>> AllocateDurable(int64_t bytes) {
    return Allocate(bytes);
  }
  // Of the GPU, or of the host or its container. Makes no CUDA context.
  virtual int64_t TotalBytes() = 0;
  // What the device could still give to anyone.
  virtual int64_t FreeBytes() = 0;
};

std::unique_ptr<MemorySource> HostMemory();
std::unique_ptr<MemorySource> IpcMemory(int index);

// A client's side of Region::descriptor() and Region::ipc_handle().
absl::StatusOr<std::unique_ptr<Region>> MapHostMemory(const Fd& descriptor, int64_t bytes);
absl::StatusOr<std::unique_ptr<Region>> MapIpcMemory(int index, const std::string& ipc_handle);
absl::StatusOr<std::unique_ptr<Region>> MapVmmMemory(int index, Fd descriptor, int64_t bytes);

absl::StatusOr<std::unique_ptr<Region>> AllocateVmmMemory(int index, int64_t bytes);

// A restarted daemon's side of durable memory. On a GPU it is mapped only by EnsureMapped(), so
// that it can be served without a CUDA context.
absl::StatusOr<std::unique_ptr<Region>> AdoptHostMemory(Fd descriptor, int64_t bytes);
std::unique_ptr<Region> AdoptVmmMemory(int index, Fd descriptor, int64_t bytes);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_MEMORY_MEMORY_H_
