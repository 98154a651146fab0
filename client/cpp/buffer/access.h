// The library's own way into Array, Buffer and Bundle.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_ACCESS_H_
#define BUFSRV_CLIENT_CPP_BUFFER_ACCESS_H_

#include <atomic>
#include <memory>

#include "bufsrv/bundle.h"
#include "common/util/status.h"
#include "kernels/copy.h"

namespace bufsrv {
class Client;
struct AllocateOptions;
}  // namespace bufsrv

namespace bufsrv::internal {

struct Hold;

// Keeps an array's memory alive.
struct Owner {
  virtual ~Owner() = default;
  virtual absl::Status CheckUsable() const { return absl::OkStatus(); }
  // For a Buffer: the hold on the memory that it lies in.
  virtual const Hold* hold() const { return nullptr; }
  virtual bool is_frame() const { return false; }

  bool durable = false;
  // The work that the release follows.
  Stream release_stream;
  // Whether the address has been let out. Until then no GPU work can be queued on the memory.
  std::atomic<bool> exposed = false;
  // Keeps the release's stream from being destroyed first.
  std::shared_ptr<void> stream_owner;
};

struct Access {
  static Array MakeArray(std::byte* base, Layout layout, Device device,
                         std::shared_ptr<Owner> owner) {
    return {base, std::move(layout), device, std::move(owner)};
  }
  static Buffer MakeBuffer(Array array) { return Buffer(std::move(array)); }
  static void SetLabel(Buffer& buffer, std::string name, uint64_t version, Metadata metadata) {
    buffer.label_ = std::make_shared<Buffer::Label>(
        Buffer::Label{std::move(name), version, std::move(metadata), buffer.owner_->durable});
  }

  static Bundle MakeBundle(Buffer bytes, std::shared_ptr<const BundleTable> table) {
    return {std::move(bytes), std::move(table)};
  }
  // Unlike Client::Empty(), this takes the arrays' places, so some may be tied.
  static absl::StatusOr<Bundle> EmptyBundle(const Client& client, absl::StatusOr<BundleTable> table,
                                            const AllocateOptions& options);
  static const BundleTable& TableOf(const Bundle& bundle) { return *bundle.table_; }
  static Buffer& BytesOf(Bundle& bundle) { return bundle.bytes_; }

  static const std::shared_ptr<Owner>& OwnerOf(const Array& array) { return array.owner_; }
  static void DropOwner(Array& array) { array.owner_.reset(); }

  // Does not count as letting the address out.
  static kernels::Operand AsOperand(const Array& array) {
    return {array.base_, array.layout_, array.device_};
  }

  // The same memory, seen through a layout that was made from the array's own.
  template <typename T>
  static absl::StatusOr<T> WithLayout(T array, absl::StatusOr<Layout> layout) {
    RETURN_IF_ERROR(array.CheckUsable());
    ASSIGN_OR_RETURN(array.layout_, std::move(layout));
    return array;
  }
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_ACCESS_H_
