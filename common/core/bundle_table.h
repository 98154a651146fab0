// What a bundle holds: keys, and where each one's array lies in the bundle's bytes.
#ifndef BUFSRV_COMMON_CORE_BUNDLE_TABLE_H_
#define BUFSRV_COMMON_CORE_BUNDLE_TABLE_H_

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "bufsrv/field.h"

namespace bufsrv {

// Every buffer and entry starts on such a boundary, which satisfies every framework.
inline constexpr int64_t kBufferAlignment = 256;

constexpr int64_t RoundUpToAlignment(int64_t bytes) {
  return (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
}

inline constexpr size_t kMaxBundleArrays = 200'000;
absl::Status CheckArrayCount(size_t count);

class BundleTable {
 public:
  struct Entry {
    std::string key;
    Layout layout;  // C order, at an offset
  };

  static absl::StatusOr<Entry> Place(std::string key, absl::Span<const int64_t> shape, DType dtype,
                                     int64_t offset);
  // A key follows the rules for a name, and comes once. Entries may share their bytes.
  static absl::StatusOr<BundleTable> Of(std::vector<Entry> entries);
  // Lays the arrays out one after another. If `same_as[i]` is below i, array i lies where that one
  // does, and is no larger.
  static absl::StatusOr<BundleTable> Pack(absl::Span<const Field> fields,
                                          absl::Span<const size_t> same_as = {});

  BundleTable(BundleTable&&) = default;
  BundleTable& operator=(BundleTable&&) = default;

  const std::vector<Entry>& entries() const { return entries_; }
  // Null if there is no such key.
  const Layout* Find(absl::string_view key) const;
  // Up to the end of the last array.
  int64_t bytes() const { return bytes_; }

 private:
  BundleTable() = default;

  std::vector<Entry> entries_;
  absl::flat_hash_map<absl::string_view, const Layout*> by_key_;  // both point into entries_
  int64_t bytes_ = 0;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_CORE_BUNDLE_TABLE_H_
