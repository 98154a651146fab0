// An array that the daemon owns.
#ifndef BUFSRV_BUFFER_H_
#define BUFSRV_BUFFER_H_

#include <array>
#include <map>
#include <string>

#include "bufsrv/array.h"

namespace bufsrv {

using Metadata = std::map<std::string, std::string>;

// What another program needs to map a GPU buffer without bufsrv. It holds nothing.
struct IpcHandle {
  std::array<char, 64> handle;  // a cudaIpcMemHandle_t
  int64_t offset;               // of the first element, in the allocation
  int64_t allocation_size;
  std::string device_uuid;
};

// The memory is released when its last Buffer and Array in this process are gone, and the GPU work
// that the process has queued by then has ended. Destroying the last one marks that work, which is
// not allowed during a CUDA graph capture: a program that captures calls Close() with a stream.
class Buffer : public Array {
 public:
  // Opens what Share() returned, in any process on this host. NotFound if the memory is gone.
  static absl::StatusOr<Buffer> Open(const std::string& reference);

  // Whether, while it has a name, it outlives a crash of the daemon. Then it has no IPC handle.
  bool durable() const { return label_->durable; }
  // Empty and 0 unless the buffer came from a name, or was published.
  const std::string& name() const { return label_->name; }
  uint64_t version() const { return label_->version; }
  const Metadata& metadata() const { return label_->metadata; }

  // Waits for the work that `stream` names, then makes this view the name's newest version.
  absl::StatusOr<uint64_t> Publish(const std::string& name, const Metadata& metadata = {},
                                   Stream stream = {});

  // Waits for the work that `stream` names, and returns a small reference to this view. The
  // reference keeps the memory until it is first opened, or the daemon's --ticket-ttl ends.
  absl::StatusOr<std::string> Share(Stream stream = {}) const;

  absl::StatusOr<IpcHandle> GetIpcHandle() const;

  // Lets go of this object's share of the memory. If that is the last, the release follows only
  // `stream`. Never waits for the GPU.
  void Close(Stream stream = {});

  absl::StatusOr<Buffer> Index(absl::Span<const Subscript> subscripts) const;
  absl::StatusOr<Buffer> Permute(absl::Span<const int64_t> axes) const;
  absl::StatusOr<Buffer> Reshape(absl::Span<const int64_t> shape) const;
  absl::StatusOr<Buffer> View(DType dtype) const;

 private:
  friend struct internal::Access;

  struct Label {
    std::string name;
    uint64_t version;
    Metadata metadata;
    bool durable;
  };

  Buffer(std::byte* base, Layout layout, Device device, std::shared_ptr<internal::Owner> owner,
         std::shared_ptr<const Label> label)
      : Array(base, std::move(layout), device, std::move(owner)), label_(std::move(label)) {}

  std::shared_ptr<const Label> label_;
};

}  // namespace bufsrv

#endif  // BUFSRV_BUFFER_H_
