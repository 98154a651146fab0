// A connection to the daemon.
//
// A failure has one of these codes, and a message that names the operation and the cause:
//   kNotFound           no such name; an expired reference
//   kInvalidArgument    a bad shape, dtype, name, file or array; a closed object; past a limit
//   kResourceExhausted  out of memory
//   kDeadlineExceeded   a timeout ran out
//   kUnavailable        no daemon, or it died; no such GPU; a parent's GPU or endpoint
//   kPermissionDenied   the daemon refuses this user; a file may not be read
#ifndef BUFSRV_CLIENT_H_
#define BUFSRV_CLIENT_H_

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "bufsrv/buffer.h"
#include "bufsrv/calls.h"
#include "bufsrv/channel.h"
#include "bufsrv/export.h"
#include "bufsrv/resizing.h"

namespace bufsrv {

struct ConnectOptions {
  // The daemon's folder. If empty: $BUFSRV_ADDRESS, else the default folder.
  std::string address = {};
  // The daemon's program, which the client starts if the address is the default folder and no
  // daemon runs there. It also asks a daemon of another protocol for its version. Looked up in
  // $PATH unless it has a slash.
  std::string program = "bufsrv";
};

// These fields mean the same in all the options below:
//   device   Where the result goes. By default the source's GPU, else the caller's current GPU,
//            else the CPU.
//   dtype    The result's type. By default the source's.
//   name     If set, the result is published under this name.
//   stream   The GPU work that the call waits for before it reads its source; see Stream.
//   durable  Whether the result, for as long as it has a name, outlives a crash of the daemon.
//   readonly   Whether every process maps the result without write access. One from Empty() or
//              Zeros() is its maker's to fill until it is published. A write faults, in the process
//              that tried it.
//   evictable  Whether the daemon may move the result from a GPU that is short of room to host
//              memory, while it has a name and no holder. It needs `readonly`.
struct AllocateOptions {
  std::optional<Device> device = {};
  absl::Duration timeout = {};  // how long to wait for memory
  bool durable = false;
  bool readonly = false;
  bool evictable = false;
};

struct PutOptions {
  std::optional<std::string> name = {};
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  Metadata metadata = {};
  Stream stream = {};
  absl::Duration timeout = {};  // how long to wait for memory
  bool durable = false;
  bool readonly = false;
  bool evictable = false;
};

struct GetOptions {
  absl::Duration timeout = {};  // how long to wait for the name, and for room if it is evicted
  uint64_t newer_than = 0;      // only a version above this will do
};

struct ConvertOptions {
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  std::optional<std::string> name = {};
  Conversion how = {};
  Stream stream = {};
  bool durable = false;
  bool readonly = false;
  bool evictable = false;
};

struct LoadOptions {
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  bool durable = false;
  bool readonly = true;
  bool evictable = false;
};

// An array that the daemon reads or writes: a Buffer or a view of one, or a name's newest version.
using Source = std::variant<Buffer, std::string>;

// An Image (bufsrv/images.h) that the daemon reads.
struct SourceImage {
  template <std::convertible_to<Source> Pixels>
  // NOLINTNEXTLINE(google-explicit-constructor): a list of Buffers or names is a list of images.
  SourceImage(Pixels pixels, std::optional<Source> chroma = {})
      : pixels(std::move(pixels)), chroma(std::move(chroma)) {}

  Source pixels;
  std::optional<Source> chroma;
};

struct ResizeOptions {
  std::optional<Device> device = {};
  std::optional<std::string> name = {};
  Resizing how = {};
  // As in Crops (bufsrv/images.h).
  std::optional<Source> boxes = {};
  std::optional<Source> sources = {};
  Stream stream = {};
  bool durable = false;
  bool readonly = false;
  bool evictable = false;
};

// A client's process, as it was when it connected. It may have exited since. For a process outside
// the daemon's pid namespace, `pid` is 0 and the texts are empty. Control characters are escaped.
struct ProcessInfo {
  int pid = 0;
  uint32_t uid = 0;
  std::string program;  // the script or module that Python runs, or else the executable's file name
  std::string command;  // the first 1,024 bytes of the command line
};

// One name, as Client::List() describes it.
struct Listing {
  std::string name;
  Layout layout;
  std::string device;  // "cpu", "cuda:N", or the UUID of a GPU that this process does not see
  uint64_t version;
  std::vector<int> holders;  // pids
  bool durable;
  std::optional<size_t> arrays;  // set for a bundle, whose layout is that of its bytes
  bool readonly = false;
  bool evictable = false;
  bool resident = true;     // false while it is evicted
  absl::Duration age = {};  // since this version was published, or last loaded
  // The process that published it. Unset if that process used gRPC alone.
  std::optional<ProcessInfo> maker = {};
};

// One channel, as Client::ListChannels() describes it.
struct ChannelListing {
  std::string name;
  Mode mode;
  std::string device;                     // as in Listing
  int64_t nbytes;                         // in all its writers' slots
  int64_t depth;                          // frames that some reader has yet to take
  uint64_t frames;                        // sent so far, by all its writers
  std::vector<int> writers;               // the pids of the open ones
  std::vector<int> readers;               // the pids of the open ones, the slowest first
  absl::Duration age = {};                // the time since its newest writer was opened
  std::optional<ProcessInfo> maker = {};  // that writer's process
};

// The daemon's memory, on one device or in total.
struct Usage {
  int64_t buffers = 0;
  int64_t clients = 0;         // on a device: those that hold a buffer there
  int64_t used_bytes = 0;      // in live buffers
  int64_t retired_bytes = 0;   // freed, but a dead client's kernels may still touch them
  int64_t reserved_bytes = 0;  // taken from the device: used, retired and pooled
};

struct Stats {
  Usage total;
  std::map<std::string, Usage> devices;  // named as in Listing
};

// A session with the daemon, through which a process makes, names and finds buffers, and opens
// channels. Thread-safe. Copies of a Client share one session. If the daemon dies, calls under way
// fail with kUnavailable, and the next call connects again.
//
// In a forked child, a Client connects anew on first use. Host buffers that the child has inherited
// stay valid. Writers and readers stay the parent's, and so does a GPU once CUDA has been started.
//
// A call with a timeout above 0 gives DeadlineExceeded within a second of that if the daemon does
// not answer, as when it is paused. Other calls wait for the daemon.
class BUFSRV_EXPORT Client {
 public:
  // Connects to the daemon, and waits for its answer. At the default folder, it first starts a
  // daemon if none runs, or replaces an idle one of another protocol that a library started.
  // Unavailable if there is no daemon of this protocol, PermissionDenied if either side does not
  // trust the other's user, and InvalidArgument for a bad address or at the daemon's
  // --max-clients.
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});

  // The daemon's folder, as an absolute path.
  const std::string& address() const;

  // Each returns a new buffer in C order, with no name. Empty() leaves its values undefined.
  //
  // If there is no room, the call waits up to `options.timeout` and then gives DeadlineExceeded.
  // With the default timeout of 0, or for a size above the daemon's limit, it gives
  // ResourceExhausted. Even with 0, it may wait some seconds for memory that is already being
  // released.
  absl::StatusOr<Buffer> Empty(absl::Span<const int64_t> shape, DType dtype,
                               const AllocateOptions& options = {}) const;
  absl::StatusOr<Buffer> Zeros(absl::Span<const int64_t> shape, DType dtype,
                               const AllocateOptions& options = {}) const;
  // Returns a new buffer in C order with a copy of `array`, cast to `options.dtype`. It waits for
  // memory as Empty() does, for the work that `options.stream` names, and for the copy. With
  // `options.name`, it then publishes the buffer as Buffer::Publish() does.
  absl::StatusOr<Buffer> Put(const Array& array, const PutOptions& options = {}) const;

  // As the three calls above, but each makes a bundle. Put() casts the float arrays to
  // `options.dtype`, except for quantized weights and their scales. Arrays that are the same memory
  // in the same order, such as tied weights, are stored once. InvalidArgument if a key comes twice
  // or is not a valid name.
  absl::StatusOr<Bundle> Empty(absl::Span<const Field> fields,
                               const AllocateOptions& options = {}) const;
  absl::StatusOr<Bundle> Zeros(absl::Span<const Field> fields,
                               const AllocateOptions& options = {}) const;
  absl::StatusOr<Bundle> Put(const KeyedArrays& arrays, const PutOptions& options = {}) const;

  // Reads files in this process, publishes the result as `name`, and returns it. A .npy file gives
  // a Buffer; a .safetensors file, a sharded index or a model's folder gives a Bundle.
  //
  // The result has the files' values. If `name` was already loaded read-only from the same
  // unchanged files, with the same dtype and device, it returns that version and reads no data,
  // unless `options` ask for it to be durable or evictable and it is not. Without
  // `options.readonly` it always reads. While another caller is loading `name`, it waits, with no
  // timeout.
  //
  // InvalidArgument for a missing or malformed file; after a bad file the name keeps what it had.
  absl::StatusOr<Stored> Load(const std::string& path, const std::string& name,
                              const LoadOptions& options = {}) const;

  // Returns the newest version of `name`, mapped into this process without a copy. The result stays
  // valid if the name is later replaced or deleted.
  //
  // If the name is missing, or its version is not above `options.newer_than`, the call waits up to
  // `options.timeout` for a publish, and then gives DeadlineExceeded. With the default timeout of 0
  // it does not wait: a missing name is NotFound, and too old a version is DeadlineExceeded.
  // InvalidArgument if the name is a bundle's or a channel's.
  //
  // An evicted name is brought back, which may evict others. The same timeout is the wait for room:
  // after it DeadlineExceeded, or with 0 ResourceExhausted, names the holders.
  absl::StatusOr<Buffer> Get(const std::string& name, const GetOptions& options = {}) const;
  // As Get(), for a bundle. InvalidArgument if the name is a single array's.
  absl::StatusOr<Bundle> GetBundle(const std::string& name, const GetOptions& options = {}) const;
  // As Get(), but returns whichever of the two the name stands for.
  absl::StatusOr<Stored> GetEither(const std::string& name, const GetOptions& options = {}) const;
  // As GetEither(), but returns a follower: a Buffer or a Bundle whose addresses never change,
  // while its Refresh(), Sleep() and Wake() change what lies behind them. InvalidArgument unless
  // the name is read-only.
  absl::StatusOr<Stored> Follow(const std::string& name, absl::Duration timeout = {}) const;
  // Moves an evictable name to host memory, and returns when its GPU memory is free.
  // InvalidArgument, naming the holders, while it is held. ResourceExhausted if the host has no
  // room. A name that is in host memory already stays there.
  absl::Status Evict(const std::string& name) const;
  // Returns the name's newest version. If it has none, it puts what `make` gives under that name,
  // with `options`. Of callers that race, in any processes, one runs `make`; if that one fails or
  // dies, the next does. The others wait up to `timeout`, and then give DeadlineExceeded.
  // InvalidArgument if the name exists, and lacks a dtype, a device or a trait that `options` ask
  // for; and from a GetOrPut() or a Load() of the same name inside `make`. Bad `options` fail
  // before `make` runs.
  using Maker = std::function<absl::StatusOr<Arrays>()>;
  absl::StatusOr<Stored> GetOrPut(const std::string& name, const Maker& make,
                                  PutOptions options = {},
                                  absl::Duration timeout = absl::InfiniteDuration()) const;
  // Removes a name, or a channel. Holders keep their buffers and frames; a channel's writers and
  // readers get NotFound from then on. NotFound if there is no such name.
  absl::Status Delete(const std::string& name) const;
  // Returns the names of buffers and bundles that start with `prefix`, in byte order. For channels,
  // call ListChannels().
  absl::StatusOr<std::vector<Listing>> List(const std::string& prefix = "") const;
  // Returns the channels whose names start with `prefix`, in byte order. A channel is listed while
  // it has an open writer, an open reader or an unread frame. Listing attaches to none of them.
  absl::StatusOr<std::vector<ChannelListing>> ListChannels(const std::string& prefix = "") const;
  // Returns the daemon's use of memory, by all its clients.
  absl::StatusOr<Stats> GetStats() const;

  // The next four calls wait for the work that the stream names, run in the daemon, and return
  // when the result is finished. NotFound if a Source is a missing name. InvalidArgument if it is a
  // whole bundle, or if the shapes, the dtypes or `how` do not allow the conversion.
  //
  // Returns `source` converted into a new buffer in C order. Here and in Stack(), a scale or an
  // offset on integers or bools needs `options.dtype`.
  absl::StatusOr<Buffer> Convert(const Source& source, const ConvertOptions& options = {}) const;
  // Converts 1 to 65,536 sources of one shape into a new buffer, along a new first axis.
  absl::StatusOr<Buffer> Stack(absl::Span<const Source> sources,
                               const ConvertOptions& options = {}) const;
  // Converts `src`, broadcast if need be, into the existing array `dst`.
  absl::Status Copy(const Source& src, const Source& dst, const Conversion& how = {},
                    Stream stream = {}) const;
  // Resizes up to 65,536 images or batches, as bufsrv::Resize() does, into a new buffer in C order:
  // N x C x `height` x `width`.
  absl::StatusOr<Buffer> Resize(absl::Span<const SourceImage> images, int64_t height, int64_t width,
                                DType dtype, const ResizeOptions& options = {}) const;

  // Attaches a new writer to the channel `name`, and makes the channel if need be. The writer gets
  // `options.slots` slots, each for a frame whose arrays have up to `slot_bytes` in all.
  // InvalidArgument if the channel has another mode or device, or 64 open writers.
  // ResourceExhausted if there is no room for the slots.
  absl::StatusOr<Writer> OpenWriter(const std::string& name, int64_t slot_bytes,
                                    const WriterOptions& options = {}) const;
  // Attaches a new reader to the channel `name`. It waits up to `options.timeout` for a writer to
  // make the channel, and then gives DeadlineExceeded, even if the timeout is 0. InvalidArgument if
  // the channel has 64 readers.
  absl::StatusOr<Reader> OpenReader(const std::string& name,
                                    const ReaderOptions& options = {}) const;

  // Serves calls to `name` on this thread, until the client is closed. Then it answers the batch in
  // hand, or gives it back if that fails, and returns OK. Any number of processes may serve a name,
  // and start before or after their callers. It goes on after a restart of the daemon. Served names
  // are apart from those of buffers and channels.
  //
  // Unavailable if a CUDA context faults. That, or an exception from `function`, counts as this
  // replica's death: its calls go to another. Python objects are refused.
  absl::Status Serve(const std::string& name, const ServedFunction& function,
                     const ServeOptions& options = {}) const;
  // The same for a function that takes its batches as lists.
  absl::Status ServeLists(const std::string& name, const ServedListFunction& function,
                          const ServeOptions& options = {}) const;
  // Returns a stub that calls `name`, which need not be served yet. It keeps this client.
  absl::StatusOr<Stub> MakeStub(const std::string& name) const;

  // Closes this Client and its copies, and calls Close(failed) on their writers and readers. Later
  // calls, and those that other threads are waiting in, fail with InvalidArgument. Buffers and
  // frames stay valid.
  void Close(std::optional<bool> failed = {}) const;

 private:
  friend struct internal::Access;
  class Impl;

  explicit Client(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

}  // namespace bufsrv

#endif  // BUFSRV_CLIENT_H_
