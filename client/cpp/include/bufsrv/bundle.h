// Several arrays in one allocation.
#ifndef BUFSRV_BUNDLE_H_
#define BUFSRV_BUNDLE_H_

#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "bufsrv/buffer.h"
#include "bufsrv/export.h"
#include "bufsrv/field.h"

namespace bufsrv {

class BundleTable;

// The keys and arrays that Client::Put() or Writer::Send() copies into a bundle, in order.
using KeyedArrays = std::vector<std::pair<std::string, Array>>;

// A fixed mapping of keys to Buffers, in the order that they were given. The keys cannot change,
// but the arrays are writable unless readonly(). Each Buffer is in C order, starts on a 256-byte
// boundary, and keeps the whole bundle's memory alive. Copies of a Bundle share that memory. Const
// methods are thread-safe.
class BUFSRV_EXPORT Bundle {
 public:
  // Returns the bundle that a reference from Share() stands for, as Buffer::Open() does.
  // InvalidArgument if the reference is a Buffer's.
  static absl::StatusOr<Bundle> Open(const std::string& reference);

  // The number of arrays.
  size_t size() const;
  // The key of array number `index`, which must be below size().
  const std::string& key(size_t index) const;
  bool contains(const std::string& key) const;
  // Returns a view of the key's array, without a call to the daemon. NotFound if there is no such
  // key.
  absl::StatusOr<Buffer> Get(const std::string& key) const;

  // The whole bundle as one array of uint8, with the padding between its arrays.
  const Buffer& bytes() const { return bytes_; }
  Device device() const { return bytes_.device(); }
  const Metadata& metadata() const { return bytes_.metadata(); }
  const std::string& name() const { return bytes_.name(); }
  uint64_t version() const { return bytes_.version(); }
  bool durable() const { return bytes_.durable(); }
  bool readonly() const { return bytes_.readonly(); }

  // Each does for the whole bundle what the Buffer method of the same name does. Buffers from Get()
  // stay valid after Close().
  absl::StatusOr<uint64_t> Publish(const std::string& name, const Metadata& metadata = {},
                                   Stream stream = {});
  absl::StatusOr<std::string> Share(Stream stream = {}, int64_t opens = 1) const;
  absl::StatusOr<bool> Refresh(absl::Duration timeout = {}) { return bytes_.Refresh(timeout); }
  absl::Status Sleep() { return bytes_.Sleep(); }
  absl::Status Wake(absl::Duration timeout = absl::InfiniteDuration()) {
    return bytes_.Wake(timeout);
  }
  void Close(Stream stream = {}) { bytes_.Close(stream); }

 private:
  friend struct internal::Access;

  Bundle(Buffer bytes, std::shared_ptr<const BundleTable> table)
      : bytes_(std::move(bytes)), table_(std::move(table)) {}

  Buffer bytes_;
  std::shared_ptr<const BundleTable> table_;
};

// What a name stands for: one array, or a bundle.
using Stored = std::variant<Buffer, Bundle>;

}  // namespace bufsrv

#endif  // BUFSRV_BUNDLE_H_
