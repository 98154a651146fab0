// Gets buffers from the daemon, and releases each when its last view has gone.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_HOLD_H_
#define BUFSRV_CLIENT_CPP_BUFFER_HOLD_H_

#include <memory>

#include "client/cpp/buffer/live_holds.h"

namespace bufsrv::internal {

// A Buffer's owner: the daemon does not reuse the memory until this is destroyed.
struct Hold final : HeldMemory {
  // `buffer` must be usable.
  static const Hold& Of(const Buffer& buffer) { return *OwnerOf(buffer)->hold(); }
  // For a buffer that a request has just given, and so is no frame and no follower.
  static Hold& OfReply(const Buffer& buffer) { return static_cast<Hold&>(*OwnerOf(buffer)); }

  using HeldMemory::HeldMemory;
  ~Hold() override;
  absl::Status CheckUsable() const override;
  const Hold* hold() const override { return this; }

  // The mapping that sealed or unsealed views use.
  const std::shared_ptr<Region>& RegionFor(bool is_sealed) const {
    return is_sealed && readonly_region != nullptr ? readonly_region : region;
  }
  // The buffer's address for the views of `owner`.
  std::byte* DataFor(const Owner& owner) const {
    return region != nullptr ? RegionFor(owner.is_sealed)->data() + offset : nullptr;
  }

  // From the daemon's reply.
  uint64_t buffer_id = 0;
  int64_t nbytes = 0;  // of the array that it described
  int64_t end = 0;     // of that array's last element, in the buffer
  int64_t offset = 0;  // of the buffer, in the region
  int64_t allocation_size = 0;
  bool is_bundle = false;
  bool is_durable = false;
  bool is_evictable = false;
  bool is_protected = false;                 // It is read-only, or will be once it is sealed.
  std::shared_ptr<const BundleTable> table;  // a bundle's, if it came with the reply
  uint64_t table_hash = 0;
  Fd descriptor;  // of the allocation, if the reply came with it
};

// Unavailable for memory on a GPU whose owner a forked child has inherited.
absl::Status CheckNotFromParent(const Birth& birth, Device device);

// How a request maps the buffer that it gets.
enum class Mapping : uint8_t {
  kAsHolder,  // without write access if it is read-only
  kAsMaker,
  kBothWays,  // a slot, whose frames are read-only if other readers may get them
  kNone,      // The Buffer has no address.
};

// Copies `durable`, `readonly` and `evictable` from options to a request.
template <typename Options, typename Request>
absl::Status SetTraits(const Options& options, Request& request) {
  if (options.evictable && !options.readonly) return Invalid("evictable needs readonly too");
  request.set_durable(options.durable);
  request.set_readonly(options.readonly);
  request.set_evictable(options.evictable);
  return absl::OkStatus();
}

// Takes the maker's write access to a read-only buffer away. It leaves any other buffer as it is.
absl::Status Seal(const Buffer& buffer);

// InvalidArgument for a bad name or timeout.
absl::StatusOr<v1::GetRequest> MakeGetRequest(const std::string& name,
                                              const GetOptions& options = {});

// Gives `holder` a new request id. The result releases that id, even if the call fails or is
// interrupted: the daemon may have granted it.
inline std::shared_ptr<Hold> NewHold(Session& session, v1::Holder& holder) {
  return std::make_shared<Hold>(session.shared_from_this(), session.NewRequest(holder));
}
// Maps the buffer that the hold's request has been given.
absl::StatusOr<Buffer> MapReply(const std::shared_ptr<Hold>& hold, absl::StatusOr<Reply> reply,
                                const Interruption& interruption, Mapping mapping);

// Gives `holder`, which lies in `request`, a new id, makes the call, and maps the buffer that
// comes. A bundle comes as its bytes: see Complete(). `sources` are what the daemon's kernels will
// read.
absl::StatusOr<Buffer> RequestBuffer(Session& session, const char* method,
                                     const google::protobuf::MessageLite& request,
                                     v1::Holder& holder, const Interruption& interruption,
                                     Mapping mapping = Mapping::kAsHolder,
                                     absl::Span<const Source> sources = {});
// The same for a get. With `unmaps_at_release` it maps nothing.
absl::StatusOr<Buffer> RequestGet(Session& session, v1::GetRequest request,
                                  const Interruption& interruption);
// The same for the buffer with this id, which is then a slot: see HeldMemory::is_slot.
absl::StatusOr<Buffer> RequestSlot(Session& session, uint64_t id, const Interruption& interruption,
                                   Mapping mapping = Mapping::kAsHolder);
// Has the daemon copy between those two, which `request` describes.
absl::Status RequestCopy(Session& session, const v1::CopyRequest& request, const Source& src,
                         const Source& dst, const Interruption& interruption);

// A session with the daemon of a usable buffer, in a forked child too.
absl::StatusOr<std::shared_ptr<Session>> SessionBeside(const Buffer& buffer);

// Refers to the buffer's view in a request of `session`, which need not be the buffer's own.
absl::Status DescribeSource(const Buffer& buffer, const Session& session, v1::Source& out);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_HOLD_H_
