// Several arrays in one allocation.
#ifndef BUFSRV_BUNDLE_H_
#define BUFSRV_BUNDLE_H_

#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "bufsrv/buffer.h"
#include "bufsrv/field.h"

namespace bufsrv {

class BundleTable;

// What a bundle is copied from.
using KeyedArrays = std::vector<std::pair<std::string, Array>>;

// A read-only mapping of keys to Buffers, in the order that they were given. Each Buffer is in C
// order, starts on a 256-byte boundary, and keeps the whole bundle's memory.
class Bundle {
 public:
  // As Buffer::Open().
  static absl::StatusOr<Bundle> Open(const std::string& reference);

  size_t size() const;
  // `index` is below size().
  const std::string& key(size_t index) const;
  bool contains(const std::string& key) const;
  // NotFound if there is no such key.
  absl::StatusOr<Buffer> Get(const std::string& key) const;

  // All its memory, as uint8.
  const Buffer& bytes() const { return bytes_; }
  Device device() const { return bytes_.device(); }
  const Metadata& metadata() const { return bytes_.metadata(); }
  const std::string& name() const { return bytes_.name(); }
  uint64_t version() const { return bytes_.version(); }
  bool durable() const { return bytes_.durable(); }

  // As a Buffer's.
  absl::StatusOr<uint64_t> Publish(const std::string& name, const Metadata& metadata = {},
                                   Stream stream = {});
  absl::StatusOr<std::string> Share(Stream stream = {}) const;
  void Close(Stream stream = {}) { bytes_.Close(stream); }

 private:
  friend struct internal::Access;

  Bundle(Buffer bytes, std::shared_ptr<const BundleTable> table)
      : bytes_(std::move(bytes)), table_(std::move(table)) {}

  Buffer bytes_;
  std::shared_ptr<const BundleTable> table_;
};

// What a name stands for.
using Stored = std::variant<Buffer, Bundle>;

}  // namespace bufsrv

#endif  // BUFSRV_BUNDLE_H_
