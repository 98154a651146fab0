// What a binding to another language needs beyond the installed headers. It is not installed, and
// may change.
#ifndef BUFSRV_CLIENT_CPP_BINDING_H_
#define BUFSRV_CLIENT_CPP_BINDING_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "bufsrv/client.h"
#include "client/cpp/buffer/counted_view.h"
#include "client/cpp/buffer/found_memory.h"
#include "client/cpp/buffer/gather.h"
#include "client/cpp/buffer/pickle_trust.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/buffer/private_memory.h"
#include "client/cpp/channel/sending.h"
#include "client/cpp/runtime/process.h"
#include "common/core/bundle_table.h"
#include "common/ring/end_reason.h"

namespace bufsrv::binding {

// The library's own headers describe these.
using internal::AllocatePrivate;
using internal::FoundMemory;
using internal::Gathered;
using internal::IsUntrusted;
using internal::MakeCountedView;
using internal::Pin;
using internal::Sending;
using internal::Wanted;

// Lets the library ask the language what it cannot see itself. Call it while no other thread uses
// the library.
void SetHooks(const internal::Hooks& hooks);

// Endpoints.

using AnyEndpoint = std::variant<const Writer*, const Reader*>;
// Ends an endpoint that the program never got, and leaves the stream as it was. Never blocks.
void CancelOpen(AnyEndpoint endpoint);
// Closes an endpoint with no failure, and fails if it does not end well, as when it has been lost.
absl::Status CloseWell(AnyEndpoint endpoint);
// How many readers are attached; or nullopt if the writer has ended, or is a parent process's.
std::optional<int> CountReaders(const Writer& writer);
bool IsQueue(const Reader& reader);

enum class RecvMode : uint8_t {
  kWait,       // as Reader::Recv()
  kTry,        // returns nullopt if no frame is there
  kTryLocally  // the same, and also if it would have to ask the daemon
};
// Receives a frame. `loop` is 0, or a number that is unique to one loop over a queue's reader.
absl::StatusOr<std::optional<Frame>> Receive(const Reader& reader, const RecvOptions& options,
                                             RecvMode mode, uint64_t loop);
// If the loop has `failed`, its unacknowledged frames return to the queue. Otherwise the reader is
// no longer at work on any frame, so the queue may end for other readers.
void EndLoop(const Reader& reader, uint64_t loop, bool failed);
// While it is `forced`, the reader counts as ready. That is for a binding that has received
// something, and has yet to give it to the program.
void ForceReady(const Reader& reader, bool forced);

// Frames. Of a Bundle, pass its bytes.

// Tells a queue's reader that the program will close this frame itself, as a `with` block does.
void ExpectClose(const Buffer& frame);
// Frame::Close().
void CloseFrame(Buffer& frame, Stream stream, FrameOutcome outcome);
// Closes a frame with no failure. If that could not acknowledge it, as when it has returned to its
// queue, this fails and leaves the frame open.
absl::Status Acknowledge(Buffer& frame);
// Makes the frame's release follow `stream`, and keeps that stream's `owner` alive until then.
void SetReleaseStream(const Buffer& frame, Stream stream, std::shared_ptr<void> owner);
// Acknowledges the queues' frames whose readers have had their end or have closed; or if the
// program has `failed`, returns them. With `all`, every other frame returns.
void SettleFramesAtExit(bool failed, bool all);

// Event loops.

// Called on any thread, perhaps more than once, and perhaps just after the wait has been dropped.
// It must only signal.
using Notify = std::function<void()>;
// Calls `notify` once a send or a receive would not wait, until the result is dropped.
absl::StatusOr<std::shared_ptr<void>> WhenReady(AnyEndpoint endpoint, Notify notify);
// Starts Client::GetEither(), and calls `notify` when its answer has come. The result finishes it,
// and may block for that; dropping the result cancels it. The result is null if the client would
// have to connect first, and may not.
using FinishGet = std::function<absl::StatusOr<Stored>()>;
absl::StatusOr<FinishGet> StartGet(const Client& client, const std::string& name,
                                   const GetOptions& options, Notify notify, bool may_connect);

// Buffers and bundles.

// Makes later work on `consumer` follow the work that `producer` names. With no `consumer`, the
// caller waits for that work. A default stream is that of `device`.
absl::Status FollowWork(Device device, Stream producer, Stream consumer);
// A copy with no name, in the same daemon and on the same device, with the same metadata.
absl::StatusOr<Stored> Duplicate(const Stored& stored);
// What a follower's Refresh(), Sleep() and Wake() change. Unlike Buffer::metadata(), it is safe
// while another thread calls those.
struct Snapshot {
  std::shared_ptr<const Metadata> metadata;
  bool is_asleep;
};
Snapshot SnapshotOf(const Buffer& buffer);
// Where a binding may keep something for as long as the array's follower lives. Null unless the
// array is a follower or a view of one, and is open. The binding guards it.
std::shared_ptr<void>* AttachmentOf(const Array& array);
// Buffer::Refresh() and Wake(), which move only if `check` accepts the new version. `read` gives
// the bytes of one of its entries.
using ReadEntry = absl::FunctionRef<absl::StatusOr<std::string>(const std::string& key)>;
using VersionCheck = std::function<absl::Status(ReadEntry read)>;
absl::StatusOr<bool> Refresh(const Buffer& buffer, absl::Duration timeout,
                             const VersionCheck& check);
absl::Status Wake(const Buffer& buffer, absl::Duration timeout, const VersionCheck& check);
// A copy of an array in C order whose data is finished. It does not wait for other GPU work.
absl::StatusOr<std::string> ReadFinished(const Array& array);
// As internal::Gather(), into the client's daemon, or into the one that has some memory. A failure
// names the `operation`.
absl::StatusOr<Gathered> Gather(const char* operation, const Client& client,
                                absl::Span<const Wanted> arrays, const AllocateOptions& options);
absl::StatusOr<Gathered> Gather(const char* operation, const FoundMemory& beside,
                                absl::Span<const Wanted> arrays, const AllocateOptions& options);
// A view of a buffer's bytes, which must be from its first. InvalidArgument unless they have it
// all.
absl::StatusOr<Buffer> ViewWithin(const Buffer& bytes, Layout layout);

// Asks once for a name's claim, which lasts until it is dropped or the process ends.
struct ClaimAnswer {
  std::shared_ptr<void> claim;  // null if another has it
  int64_t note;                 // of whoever has it
};
absl::StatusOr<ClaimAnswer> Claim(const Client& client, const std::string& name, int64_t note);

// Copying a buffer to another daemon.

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
// Between a device and "cpu" or its UUID, which mean the same to every process of a machine.
absl::StatusOr<std::string> PlaceOf(Device device);
absl::StatusOr<Device> DeviceAt(const std::string& place);

}  // namespace bufsrv::binding

#endif  // BUFSRV_CLIENT_CPP_BINDING_H_
