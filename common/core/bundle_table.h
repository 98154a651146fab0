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

// The entry that has a packed object's pickle. Its size may change between versions of a name.
inline constexpr char kPickleKey[] = "bufsrv.pickle";

inline constexpr size_t kMaxBundleArrays = 200'000;
// InvalidArgument if `count` is above kMaxBundleArrays.
absl::Status CheckArrayCount(size_t count);

// A bundle's table: its entries in order, and an index by key. Immutable once shared. Every failure
// is InvalidArgument.
class BundleTable {
 public:
  struct Entry {
    std::string key;
    Layout layout;  // C order, at an offset
  };

  // Returns the entry for an array in C order that starts `offset` bytes into the bundle.
  static absl::StatusOr<Entry> Place(std::string key, absl::Span<const int64_t> shape, DType dtype,
                                     int64_t offset);
  // Makes a table of entries that are already placed. Each key must be a valid name and come once,
  // and each array be in C order at a multiple of kBufferAlignment. Entries may share their bytes.
  static absl::StatusOr<BundleTable> Of(std::vector<Entry> entries);
  // Makes a table that lays the arrays out one after another, each aligned. If `same_as[i]` is
  // below i, array i shares the offset of array `same_as[i]`, and must be no larger.
  static absl::StatusOr<BundleTable> Pack(absl::Span<const Field> fields,
                                          absl::Span<const size_t> same_as = {});

  // Returns the same entries in the same order, with offsets assigned in the order of the keys and
  // kPickleKey last. So the offsets do not depend on the order in which the arrays were given.
  absl::StatusOr<BundleTable> LaidOutByKey() const;

  BundleTable(BundleTable&&) = default;
  BundleTable& operator=(BundleTable&&) = default;

  const std::vector<Entry>& entries() const { return entries_; }
  // Null if there is no such key.
  const Layout* Find(absl::string_view key) const;
  // The bundle's size: the offset where its last array ends.
  int64_t bytes() const { return bytes_; }

  // Whether the bundle was read from a file, or has a copy of a pickle that another user may have
  // written.
  bool untrusted() const { return untrusted_; }
  void set_untrusted(bool untrusted) { untrusted_ = untrusted; }

  // A hash of the table, comparable only within this process. 0 until MakeHash().
  uint64_t hash() const { return hash_; }
  void MakeHash();

 private:
  BundleTable() = default;

  std::vector<Entry> entries_;
  absl::flat_hash_map<absl::string_view, const Layout*> by_key_;  // both point into entries_
  int64_t bytes_ = 0;
  uint64_t hash_ = 0;
  bool untrusted_ = false;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_CORE_BUNDLE_TABLE_H_
