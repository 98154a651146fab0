// Names and references, for a Buffer and a Bundle alike.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_SHARING_H_
#define BUFSRV_CLIENT_CPP_BUFFER_SHARING_H_

#include <string>

#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {

// Whether a Buffer stands for itself, or for the Bundle whose bytes it is.
enum class Part : uint8_t {
  kView,
  kBundle,
};

// Waits for the work that `stream` names, and then does as PublishFinished().
absl::StatusOr<uint64_t> Publish(Buffer& buffer, Part part, const std::string& name,
                                 const Metadata& metadata, Stream stream);
// Seals and publishes the buffer, whose writes have finished, and labels it unless it is a
// follower. Returns the version. `fingerprint` is a PublishRequest's `origin`.
absl::StatusOr<uint64_t> PublishFinished(Buffer& buffer, Part part, const std::string& name,
                                         const Metadata& metadata, const Interruption& interruption,
                                         const std::string& fingerprint = {});

// Buffer::Share() and Buffer::Open(), for either kind. With 0 `opens`, the reference has no
// ticket, and opens only while something else keeps the buffer.
absl::StatusOr<std::string> Share(const Buffer& buffer, Part part, Stream stream, int64_t opens);
absl::StatusOr<Stored> OpenReference(const std::string& reference);

// Client::GetEither().
absl::StatusOr<Stored> Get(Session& session, const std::string& name, const GetOptions& options,
                           const Interruption& interruption);
// Takes a buffer as the daemon has just given it, and if that is a bundle, fetches its table.
absl::StatusOr<Stored> Complete(Buffer buffer, const Interruption& interruption);

// InvalidArgument if `stored` is of the other kind.
template <typename Wanted>
absl::StatusOr<Wanted> Only(absl::StatusOr<Stored> stored) {
  RETURN_IF_ERROR(stored.status());
  if (auto* wanted = std::get_if<Wanted>(&*stored)) return std::move(*wanted);
  return std::is_same_v<Wanted, Buffer> ? Invalid("it is a bundle; use GetBundle or Bundle::Open")
                                        : Invalid("it is not a bundle; use Get or Buffer::Open");
}

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_SHARING_H_
