// An array that the daemon owns.
#ifndef BUFSRV_BUFFER_H_
#define BUFSRV_BUFFER_H_

#include <array>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "bufsrv/array.h"
#include "bufsrv/export.h"

namespace bufsrv {

using Metadata = std::map<std::string, std::string>;

// What a program without bufsrv needs to map a GPU buffer. The handle does not keep the memory
// alive: keep the Buffer while the handle is in use.
struct IpcHandle {
  std::array<char, 64> handle;  // a cudaIpcMemHandle_t
  int64_t offset;               // of the first element, in the allocation
  int64_t allocation_size;
  std::string device_uuid;
};

// An Array in memory that the daemon owns and that other processes can map. Copies and views of a
// Buffer share one hold on that memory. Const methods are thread-safe. client.h lists the status
// codes.
//
// The hold is released when the last of those copies and views is gone, and the GPU work that the
// process has queued by then has ended. Destroying the last one records a fence after all of that
// work, which CUDA does not allow during a graph capture. So a program that captures graphs must
// end each Buffer with Close(stream).
class BUFSRV_EXPORT Buffer : public Array {
 public:
  // Returns the view that a reference from Share() stands for. Any process on this host may call
  // it, without a Client: it connects to the daemon that the reference names. NotFound if the
  // memory is gone, and InvalidArgument if `reference` is malformed or is a Bundle's.
  static absl::StatusOr<Buffer> Open(const std::string& reference);

  // Whether the buffer outlives a crash of the daemon for as long as it has a name. A durable
  // buffer has no IPC handle.
  bool durable() const { return label_->durable; }
  // The name and version that this object was got or published under; otherwise empty and 0. They
  // do not change when the name is later replaced or deleted, except that a follower and its views
  // report the version that they show. For those, metadata() is valid until that changes.
  const std::string& name() const { return label_->name; }
  uint64_t version() const { return label()->version; }
  const Metadata& metadata() const { return label()->metadata; }

  // Waits for the work that `stream` names, then atomically makes this view the newest version of
  // `name`. Returns that version, and updates name(), version() and metadata(). The name keeps the
  // memory after this process exits, and holders of an older version keep theirs. InvalidArgument
  // for a bad name, for metadata over 4 MiB, or for a Frame.
  //
  // A read-only buffer from Empty() or Zeros() loses its write access here, with all its views.
  absl::StatusOr<uint64_t> Publish(const std::string& name, const Metadata& metadata = {},
                                   Stream stream = {});

  // Waits for the work that `stream` names, and returns a small reference to this view, for Open()
  // in any process on this host. The reference keeps the memory until it has been opened `opens`
  // times, or until the daemon's --ticket-ttl after this process has ended. After that it opens
  // only while something else keeps the buffer. InvalidArgument for a Frame, or `opens` below 0.
  absl::StatusOr<std::string> Share(Stream stream = {}, int64_t opens = 1) const;

  // Returns the CUDA IPC handle of the allocation that this view lies in, and the view's offset
  // there. InvalidArgument if the buffer is in host or VMM memory (as a durable or read-only buffer
  // is, and any under `serve --gpu-memory=vmm`), or has no bytes.
  absl::StatusOr<IpcHandle> GetIpcHandle() const;

  // The next three are for a follower, which Client::Follow() gives; otherwise InvalidArgument.
  // Each acts on all its copies and views, and first waits for all the GPU work that the process
  // has queued. No other thread may use the arrays meanwhile. After a failure nothing has changed.
  // Closing the Client ends their waits, and later calls still work.

  // Puts the name's newest version behind the same addresses, with no copy. It waits up to
  // `timeout` for one that is newer, and returns whether there was one. InvalidArgument, naming the
  // first difference, if that has other keys, shapes, dtypes or ties, or if the follower is asleep.
  absl::StatusOr<bool> Refresh(absl::Duration timeout = {});
  // Releases the memory, and keeps the addresses. Touching them before Wake() is a fault.
  absl::Status Sleep();
  // Puts the name's newest version behind the addresses. If that has been evicted, it waits for
  // room as Client::Get() does. NotFound if the name is gone, and InvalidArgument as for Refresh().
  absl::Status Wake(absl::Duration timeout = absl::InfiniteDuration());

  // Drops this object's share of the hold; other copies and views stay valid. If it was the last
  // share, the hold is released once the work that `stream` names has ended. Otherwise `stream` is
  // ignored. Never waits for the GPU, and closing twice is harmless.
  void Close(Stream stream = {});

  // Views, as for an Array. Each is a Buffer that shares this one's hold.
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

  std::shared_ptr<const Label> label() const;

  std::shared_ptr<const Label> label_;
};

}  // namespace bufsrv

#endif  // BUFSRV_BUFFER_H_
