// A connection to the daemon.
//
// A failure has one of these codes, and a message that names the operation and the cause:
//   kNotFound           no such name; an expired reference
//   kInvalidArgument    a bad shape, dtype, name, file or array; a closed object; past a limit
//   kResourceExhausted  out of memory
//   kDeadlineExceeded   a timeout ran out
//   kUnavailable        no daemon, or it died; no such GPU; use after fork()
//   kPermissionDenied   the daemon refuses this user; a file may not be read
#ifndef BUFSRV_CLIENT_H_
#define BUFSRV_CLIENT_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "bufsrv/buffer.h"
#include "bufsrv/channel.h"

namespace bufsrv {

struct ConnectOptions {
  // The daemon's folder. If empty: $BUFSRV_ADDRESS, else the per-user folder.
  std::string address = {};
  // Started if no daemon runs at the per-user folder. Looked up in $PATH unless it has a slash.
  std::string program = "bufsrv";
};

// In all of these, no device means the source's GPU, else the caller's current GPU, else the CPU.
// A durable buffer, while it has a name, outlives a crash of the daemon.
struct AllocateOptions {
  std::optional<Device> device = {};
  absl::Duration timeout = {};  // how long to wait for memory
  bool durable = false;
};

struct PutOptions {
  std::optional<std::string> name = {};
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  Metadata metadata = {};
  Stream stream = {};
  absl::Duration timeout = {};  // how long to wait for memory
  bool durable = false;
};

struct GetOptions {
  absl::Duration timeout = {};  // how long to wait for the name
  uint64_t newer_than = 0;      // only a version above this will do
};

struct ConvertOptions {
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  std::optional<std::string> name = {};
  Conversion how = {};
  Stream stream = {};
  bool durable = false;
};

struct LoadOptions {
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  bool durable = false;
};

// A buffer or a view of one, or a name.
using Source = std::variant<Buffer, std::string>;

struct Listing {
  std::string name;
  Layout layout;
  std::string device;  // "cpu", "cuda:N", or the UUID of a GPU that this process does not see
  uint64_t version;
  std::vector<int> holders;  // pids
  bool durable;
  std::optional<size_t> arrays;  // set for a bundle, whose layout is that of its bytes
};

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

// Thread-safe. Copies share one connection. If the daemon dies, calls fail with kUnavailable, and
// the next one connects again.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});

  const std::string& address() const;

  absl::StatusOr<Buffer> Empty(absl::Span<const int64_t> shape, DType dtype,
                               const AllocateOptions& options = {}) const;
  absl::StatusOr<Buffer> Zeros(absl::Span<const int64_t> shape, DType dtype,
                               const AllocateOptions& options = {}) const;
  // Copies the array once, into C order, and returns when that is done.
  absl::StatusOr<Buffer> Put(const Array& array, const PutOptions& options = {}) const;

  // The same for bundles. Put() casts only the floats to a `dtype`, and arrays that are the same
  // memory stay so.
  absl::StatusOr<Bundle> Empty(absl::Span<const Field> fields,
                               const AllocateOptions& options = {}) const;
  absl::StatusOr<Bundle> Zeros(absl::Span<const Field> fields,
                               const AllocateOptions& options = {}) const;
  absl::StatusOr<Bundle> Put(const KeyedArrays& arrays, const PutOptions& options = {}) const;

  // Reads a .npy file into a Buffer; or a .safetensors file, a sharded index or a model's folder
  // into a Bundle. If the name has those same files already, or is about to, it returns that.
  absl::StatusOr<Stored> Load(const std::string& path, const std::string& name,
                              const LoadOptions& options = {}) const;

  // The first two refuse a name of the other kind.
  absl::StatusOr<Buffer> Get(const std::string& name, const GetOptions& options = {}) const;
  absl::StatusOr<Bundle> GetBundle(const std::string& name, const GetOptions& options = {}) const;
  absl::StatusOr<Stored> GetEither(const std::string& name, const GetOptions& options = {}) const;
  // Removes a name, or a channel.
  absl::Status Delete(const std::string& name) const;
  absl::StatusOr<std::vector<Listing>> List(const std::string& prefix = "") const;
  absl::StatusOr<Stats> GetStats() const;

  // These wait for the work that the stream names, run in the daemon, and return when it is done.
  absl::StatusOr<Buffer> Convert(const Source& source, const ConvertOptions& options = {}) const;
  absl::StatusOr<Buffer> Stack(absl::Span<const Source> sources,
                               const ConvertOptions& options = {}) const;
  absl::Status Copy(const Source& src, const Source& dst, const Conversion& how = {},
                    Stream stream = {}) const;

  // Makes the channel if need be. `slot_bytes` is the most that a frame's arrays may have.
  absl::StatusOr<Writer> OpenWriter(const std::string& name, int64_t slot_bytes,
                                    const WriterOptions& options = {}) const;
  absl::StatusOr<Reader> OpenReader(const std::string& name,
                                    const ReaderOptions& options = {}) const;

  // Closes its writers and readers, and ends the calls that other threads are waiting in. Buffers
  // and frames stay valid.
  void Close() const;

 private:
  friend struct internal::Access;
  class Impl;

  explicit Client(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  absl::StatusOr<Bundle> EmptyWithTable(absl::StatusOr<BundleTable> table,
                                        const AllocateOptions& options) const;

  std::shared_ptr<Impl> impl_;
};

}  // namespace bufsrv

#endif  // BUFSRV_CLIENT_H_
