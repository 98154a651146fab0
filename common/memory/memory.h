// One interface to the three kinds of shared memory.
#ifndef BUFSRV_COMMON_MEMORY_MEMORY_H_
#define BUFSRV_COMMON_MEMORY_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "bufsrv/device.h"
#include "common/util/fd.h"

namespace bufsrv {

// How memory is made, and what another process needs to map it.
enum class MemoryKind : uint8_t {
  kHost,  // a sealed memfd
  kIpc,   // cudaMalloc, shared by an IPC handle. It goes with the process that made it.
  kVmm,   // cuMemCreate, shared by a descriptor. It lives while anyone has that or a mapping.
};

// One allocation, mapped in this process until the Region is destroyed. Destroying IPC memory waits
// for the process's running kernels, and meanwhile blocks its launches. Thread-safe.
class Region {
 public:
  Region();
  Region(Region&&) = delete;
  virtual ~Region();

  // Maps memory from AdoptVmmMemory() on first use; until then its data() is null. Every other
  // region is mapped already.
  virtual absl::Status EnsureMapped() { return absl::OkStatus(); }
  virtual std::byte* data() const = 0;
  // The bytes of a cudaIpcMemHandle_t. Empty unless this is IPC memory.
  virtual std::string ipc_handle() const { return {}; }
  // What shares host or VMM memory. It is -1 for IPC memory, and in a client.
  virtual int descriptor() const { return -1; }
  // Maps imported IPC memory for each peer GPU on which the process has come to have a context.
  // VMM memory is mapped for every peer from the start.
  virtual void ReachPeers() {}
  // Takes this process's write access away, for good. IPC memory cannot.
  virtual absl::Status Protect() { return absl::InvalidArgumentError("it cannot be read-only"); }

  // The rest is for host memory, which crosses to or from a GPU several times faster once pinned.

  // Counts a copy of `bytes` to or from a GPU. True, only once, when pinning has become worth its
  // cost.
  virtual bool CountCrossing(int64_t /*bytes*/) { return false; }
  // Pins all of it, through that GPU's context, until the region is destroyed. It stays as it is if
  // the driver refuses, or the process would pass the limit on what it has pinned.
  enum class PinLimit : uint8_t { kQuarterOfHost, kNone };
  virtual void Pin(int /*gpu*/, PinLimit /*limit*/) {}
  virtual bool is_pinned() const { return false; }
};

// ResourceExhausted if the process is close to vm.max_map_count, at which it could no longer start
// a thread. Every function that maps a Region calls this first. Thread-safe, and usually one
// comparison.
absl::Status CheckRoomForMapping();

// A fixed range of addresses, to which one allocation at a time is mapped read-only. While none is
// mapped, as at the start, an access faults. No thread or kernel may use the range during a change.
class Window : public Region {
 public:
  // Puts the allocation behind the addresses, in place of any other. After a failure the old one is
  // still there. `bytes` must not be above the size that the window was made with.
  virtual absl::Status Show(const Fd& descriptor, int64_t bytes) = 0;
  virtual void Clear() = 0;
};

// `bytes` is a multiple of 2 MiB.
absl::StatusOr<std::unique_ptr<Window>> HostWindow(int64_t bytes);
absl::StatusOr<std::unique_ptr<Window>> VmmWindow(int index, int64_t bytes);

// Makes one kind of memory on one device. Thread-safe. Tests wrap it to inject faults.
class MemorySource {
 public:
  virtual ~MemorySource() = default;

  // ResourceExhausted if there is no room. VMM memory comes in multiples of 2 MiB.
  virtual absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) = 0;
  // The size of the GPU, or of the host or this process's cgroup. Makes no CUDA context.
  virtual int64_t TotalBytes() = 0;
  // What the device could still give to anyone.
  virtual int64_t FreeBytes() = 0;
};

std::unique_ptr<MemorySource> HostMemory();
std::unique_ptr<MemorySource> IpcMemory(int index);
std::unique_ptr<MemorySource> VmmMemory(int index);

// For a client: each maps what the daemon's Region::descriptor() or ipc_handle() gave.
absl::StatusOr<std::unique_ptr<Region>> MapHostMemory(const Fd& descriptor, int64_t bytes,
                                                      bool readonly = false);
absl::StatusOr<std::unique_ptr<Region>> MapIpcMemory(int index, const std::string& ipc_handle);
absl::StatusOr<std::unique_ptr<Region>> MapVmmMemory(int index, Fd descriptor, int64_t bytes,
                                                     bool readonly = false);

// Maps whichever kind of memory is shared by a descriptor on that device.
inline absl::StatusOr<std::unique_ptr<Region>> MapByDescriptor(Device device, Fd descriptor,
                                                               int64_t bytes, bool readonly) {
  return device.is_gpu() ? MapVmmMemory(device.index(), std::move(descriptor), bytes, readonly)
                         : MapHostMemory(descriptor, bytes, readonly);
}

// For a daemon that has restarted: each takes over a descriptor that the keeper preserved. VMM
// memory is not mapped yet, so that it can be served without a CUDA context.
absl::StatusOr<std::unique_ptr<Region>> AdoptHostMemory(Fd descriptor, int64_t bytes);
std::unique_ptr<Region> AdoptVmmMemory(int index, Fd descriptor, int64_t bytes);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_MEMORY_MEMORY_H_
