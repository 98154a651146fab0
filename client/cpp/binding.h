// The little that a binding to another language needs beyond the installed headers. It is not
// installed, and may change.
#ifndef BUFSRV_CLIENT_CPP_BINDING_H_
#define BUFSRV_CLIENT_CPP_BINDING_H_

#include <memory>
#include <string>

#include "bufsrv/client.h"
#include "client/cpp/runtime/process.h"
#include "common/core/bundle_table.h"

namespace bufsrv::binding {

using internal::Hooks;

// Lets the library ask the language what it cannot see itself. Call it while no other thread uses
// the library.
void SetHooks(const Hooks& hooks);

// For endings.

// Whether the writer is this process's, and has not ended.
bool IsOpen(const Writer& writer);
// Frame::Close(), for a frame that has become a Buffer or a Bundle.
void CloseFrame(Buffer& frame, Stream stream, bool failed);
void CloseFrame(Bundle& frame, Stream stream, bool failed);
// For the start of a `with` block, which will close the frame.
void EnterFrame(const Buffer& frame);
// Acknowledges the queues' frames whose readers have had their end or have closed; or if the
// program has `failed`, returns them. With `all`, every other frame returns.
void SettleFramesAtExit(bool failed, bool all);

// One loop over a queue's reader. Not thread-safe.
class QueueLoop {
 public:
  explicit QueueLoop(const Reader& reader);

  uint64_t id() const { return id_; }
  // Notes that the loop with that id gives the frame.
  static void Give(uint64_t id, const Buffer& frame);
  // Notes that the loop's frames so far do not depend on how it ends.
  static void Forget(uint64_t id, const Reader& reader);
  // If the loop has `failed`, its frames return unless they are acknowledged. Otherwise the reader
  // is no longer at work on any frame.
  void End(bool failed) const;

 private:
  std::shared_ptr<internal::ReaderImpl> reader_;
  uint64_t id_;
};
bool IsQueue(const Reader& reader);

// For an interruption that comes after a call has succeeded, and before the program has its result.

// Ends the endpoint, and leaves the stream as it was. Never blocks.
void Withdraw(const Writer& writer);
void Withdraw(const Reader& reader);
// Closes a queue's frame, and returns it to its place in the queue.
void GiveBackUnseen(Buffer& frame);
void GiveBackUnseen(Bundle& frame);
// Makes the frame's release follow all of the process's work.
void ForgetStream(const Buffer& frame);

// Keeps `object` alive until the frame has been released, for the sake of its stream.
void KeepUntilRelease(const Buffer& frame, std::shared_ptr<void> object);

// For the array protocols.

// Waits for the work that `stream` names. A default stream is that of `device`.
absl::Status WaitForWork(Device device, Stream stream);
// Makes later work on `stream` follow what is queued on `producer`. With no stream, it waits.
absl::Status FollowProducer(Device device, uintptr_t producer, Stream stream);
// A new array in C order, in memory of this process's own; and a copy in such an array.
absl::StatusOr<Array> EmptyPrivate(absl::Span<const int64_t> shape, DType dtype, Device device);
absl::StatusOr<Array> Clone(const Array& array, Device device);
// A copy with no name, in the same daemon and on the same device, with the same metadata.
absl::StatusOr<Buffer> Duplicate(const Buffer& buffer);
absl::StatusOr<Bundle> Duplicate(const Bundle& bundle);

// For followers.

// Unlike Buffer::metadata(), it is safe while another thread refreshes.
Metadata CopyMetadata(const Buffer& buffer);
bool IsFollower(const Buffer& buffer);
bool IsAsleep(const Buffer& buffer);

// For packed objects.

// Each of a bundle's arrays starts at a multiple of this many bytes.
inline constexpr int64_t kArrayAlignment = kBufferAlignment;
using ::bufsrv::kPickleKey;
// Whether only this user can have written the bundle: see internal::IsUntrusted().
absl::StatusOr<bool> IsPrivate(const Bundle& bundle);
// A copy of an array in C order whose data is finished. It does not wait for other GPU work.
absl::StatusOr<std::string> ReadFinished(const Array& array);
// The same memory as a bundle of `fields`, laid out one after another from its start.
absl::StatusOr<Bundle> Carve(const Bundle& bundle, absl::Span<const Field> fields);

// For a data loader.

// Like Buffer::Share(), but the reference opens only while something else keeps the buffer.
absl::StatusOr<std::string> Refer(const Buffer& buffer);
// See buffer/counted_view.h.
absl::StatusOr<Array> CountedView(const Buffer& buffer, bool for_program);
// Pins a host buffer's allocation, if it can.
absl::Status Pin(const Buffer& buffer, Device gpu);
// How many readers are attached now.
absl::StatusOr<int> CountReaders(const Writer& writer);

// For making a buffer's like in another daemon.

// Like Client::Empty(), but each array lies at the given offset, so that some may be tied.
struct PlacedField {
  Field field;
  int64_t offset;
};
absl::StatusOr<Bundle> EmptyBundle(const Client& client, absl::Span<const PlacedField> fields,
                                   const AllocateOptions& options);
// The buffer's memory as a transfer uses it. The array keeps the buffer, and is writable even if
// that is read-only or becomes so: a network card registers only writable memory, and a transfer
// goes on while the buffer is sealed.
struct Transferable {
  Array array;
  uintptr_t allocation;  // where the whole allocation is mapped, or 0 if there are no bytes
  int64_t allocation_bytes;
};
absl::StatusOr<Transferable> MapForTransfer(const Buffer& buffer);
// Takes the maker's write access to a read-only buffer away, as publishing it would.
absl::Status Seal(const Buffer& buffer);
// The folder of the buffer's daemon.
absl::StatusOr<std::string> AddressOf(const Buffer& buffer);
// Changes what the object reports, and publishes nothing.
void SetLabel(Buffer& buffer, std::string name, uint64_t version, Metadata metadata);
void SetLabel(Bundle& bundle, std::string name, uint64_t version, Metadata metadata);
// Between a device and "cpu" or its UUID, which mean the same to every process of a machine.
absl::StatusOr<std::string> PlaceOf(Device device);
absl::StatusOr<Device> DeviceAt(const std::string& place);

}  // namespace bufsrv::binding

#endif  // BUFSRV_CLIENT_CPP_BINDING_H_
