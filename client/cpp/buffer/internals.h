// What the library may do to an Array, a Buffer and a Bundle that its users may not.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_INTERNALS_H_
#define BUFSRV_CLIENT_CPP_BUFFER_INTERNALS_H_

#include <atomic>
#include <memory>
#include <string>

#include "bufsrv/client.h"
#include "common/util/fork.h"
#include "common/util/status.h"
#include "kernels/copy.h"

namespace bufsrv::internal {

struct Hold;
class Follower;

// Keeps an array's memory alive. All the views of the array share it, and destroying it releases
// the memory.
struct Owner {
  virtual ~Owner() = default;
  virtual absl::Status CheckUsable() const { return absl::OkStatus(); }
  // For a Buffer: the hold on the memory that it lies in.
  virtual const Hold* hold() const { return nullptr; }
  virtual bool is_frame() const { return false; }
  virtual Follower* follower() { return nullptr; }

  const Birth birth;
  // The work that the release follows.
  Stream release_stream;
  // Whether the program has been given the address. Until then it can have queued no GPU work on
  // the memory, so the release needs no fence.
  std::atomic<bool> exposed = false;
  // Whether the memory is a read-only buffer's, which this owner's views may not write to.
  std::atomic<bool> is_sealed = false;
  // Whether the memory is a bundle's whose table is BundleTable::untrusted().
  std::atomic<bool> is_untrusted = false;
  // Whether the library's own copies, or a channel's frames, have had the address.
  std::atomic<bool> used_by_library = false;
  // How many of this process's requests the daemon may be writing here for.
  std::atomic<int> daemon_writes = 0;
  // Keeps `release_stream` from being destroyed before the release.
  std::shared_ptr<void> stream_owner;
};

// The friend of the public classes. The rest of the library uses the functions below.
struct Access {
  using Label = Buffer::Label;
  using ClientImpl = Client::Impl;

  static constexpr auto kBase = &Array::base_;
  static constexpr auto kLayout = &Array::layout_;
  static constexpr auto kOwner = &Array::owner_;
  static constexpr auto kLabel = &Buffer::label_;
  static constexpr auto kCurrentLabel = &Buffer::label;
  static constexpr auto kBytes = &Bundle::bytes_;
  static constexpr auto kTable = &Bundle::table_;
  static constexpr auto kClientImpl = &Client::impl_;
  static constexpr auto kWriterImpl = &Writer::impl_;
  static constexpr auto kReaderImpl = &Reader::impl_;

  template <typename T, typename... Arguments>
  static T Make(Arguments&&... arguments) {
    return T(std::forward<Arguments>(arguments)...);
  }
};

// A Buffer's name, version and metadata, and whether it is durable.
using Label = Access::Label;

inline Buffer MakeBuffer(std::byte* base, Layout layout, Device device,
                         std::shared_ptr<Owner> owner, Label label) {
  return Access::Make<Buffer>(base, std::move(layout), device, std::move(owner),
                              std::make_shared<const Label>(std::move(label)));
}

Bundle MakeBundle(Buffer bytes, std::shared_ptr<const BundleTable> table);

// Changes what this object reports. The daemon and the buffer's other views are not told.
inline void SetLabel(Buffer& buffer, std::string name, uint64_t version, Metadata metadata) {
  buffer.*Access::kLabel = std::make_shared<const Label>(
      Label{std::move(name), version, std::move(metadata), buffer.durable()});
}

// Unlike what metadata() returns, it stays valid while a follower changes.
inline std::shared_ptr<const Label> LabelOf(const Buffer& buffer) {
  return (buffer.*Access::kCurrentLabel)();
}

// Null once a Buffer is closed.
inline const std::shared_ptr<Owner>& OwnerOf(const Array& array) { return array.*Access::kOwner; }
inline const BundleTable& TableOf(const Bundle& bundle) { return *(bundle.*Access::kTable); }
inline Buffer& BytesOf(Bundle& bundle) { return bundle.*Access::kBytes; }
inline Buffer& MemoryOf(Stored& stored) {
  auto* const bundle = std::get_if<Bundle>(&stored);
  return bundle != nullptr ? BytesOf(*bundle) : std::get<Buffer>(stored);
}
// Null unless the array is a follower or a view of one, and is open.
inline Follower* FollowerOf(const Array& array) {
  return OwnerOf(array) != nullptr ? OwnerOf(array)->follower() : nullptr;
}

// Unlike Array::data(), this does not count as giving the program the address.
inline kernels::Operand AsOperand(const Array& array) {
  if (const auto& owner = OwnerOf(array)) {
    owner->used_by_library.store(true, std::memory_order_relaxed);
  }
  return {array.*Access::kBase, array.layout(), array.device()};
}

// The same memory, seen through a layout that lies within it.
template <typename T>
absl::StatusOr<T> WithLayout(T array, absl::StatusOr<Layout> layout) {
  RETURN_IF_ERROR(array.CheckUsable());
  ASSIGN_OR_RETURN(array.*Access::kLayout, std::move(layout));
  return array;
}

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_INTERNALS_H_
