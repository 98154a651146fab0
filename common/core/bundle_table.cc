#include "common/core/bundle_table.h"

#include <algorithm>
#include <string_view>

#include "absl/hash/hash.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv {

absl::Status CheckArrayCount(size_t count) {
  if (count <= kMaxBundleArrays) return absl::OkStatus();
  return Invalid("there are ", count, " arrays or more, and the limit for a bundle is ",
                 kMaxBundleArrays);
}

absl::StatusOr<BundleTable::Entry> BundleTable::Place(std::string key,
                                                      absl::Span<const int64_t> shape, DType dtype,
                                                      int64_t offset) {
  absl::StatusOr<Layout> layout = Layout::Contiguous(dtype, shape);
  if (layout.ok()) layout = Layout::Strided(dtype, shape, layout->strides(), offset);
  if (!layout.ok()) return Annotate(Quote(key), layout.status());
  return Entry{std::move(key), *std::move(layout)};
}

absl::StatusOr<BundleTable> BundleTable::Of(std::vector<Entry> entries) {
  RETURN_IF_ERROR(CheckArrayCount(entries.size()));
  BundleTable table;
  table.entries_ = std::move(entries);
  table.by_key_.reserve(table.entries_.size());
  for (const auto& [key, layout] : table.entries_) {
    RETURN_IF_ERROR(Annotate("a key", CheckName(key)));
    if (!layout.IsContiguous() || layout.offset() < 0 || layout.offset() % kBufferAlignment != 0) {
      return Invalid(Quote(key), " is not in C order at a multiple of ", kBufferAlignment,
                     " bytes");
    }
    if (!table.by_key_.emplace(key, &layout).second) {
      return Invalid("the key ", Quote(key), " comes twice");
    }
    table.bytes_ = std::max(table.bytes_, layout.extent().end);
  }
  return table;
}

absl::StatusOr<BundleTable> BundleTable::Pack(absl::Span<const Field> fields,
                                              absl::Span<const size_t> same_as) {
  std::vector<Entry> entries;
  entries.reserve(fields.size());
  int64_t end = 0;
  for (const Field& field : fields) {
    const size_t index = entries.size();
    const bool tied = index < same_as.size() && same_as[index] < index;
    const int64_t offset = tied ? entries[same_as[index]].layout.offset() : RoundUpToAlignment(end);
    ASSIGN_OR_RETURN(Entry entry, Place(field.key, field.shape, field.dtype, offset));
    end = std::max(end, entry.layout.extent().end);
    entries.push_back(std::move(entry));
  }
  return Of(std::move(entries));
}

absl::StatusOr<BundleTable> BundleTable::LaidOutByKey() const {
  std::vector<Entry> entries = entries_;
  std::vector<Entry*> by_key;
  by_key.reserve(entries.size());
  absl::flat_hash_map<int64_t, int64_t> bytes_at;  // the largest entry's size, by old offset
  for (Entry& entry : entries) {
    by_key.push_back(&entry);
    int64_t& bytes = bytes_at[entry.layout.offset()];
    bytes = std::max(bytes, entry.layout.nbytes());
  }
  std::ranges::sort(by_key, {}, [](const Entry* entry) {
    return std::pair<bool, std::string_view>(entry->key == kPickleKey, entry->key);
  });
  absl::flat_hash_map<int64_t, int64_t> moves;  // from an old offset to the new
  int64_t end = 0;
  for (Entry* const entry : by_key) {
    const Layout& old = entry->layout;
    int64_t offset = 0;
    if (old.nbytes() > 0) {
      const auto [move, is_first] = moves.try_emplace(old.offset(), RoundUpToAlignment(end));
      offset = move->second;
      if (is_first) end = offset + bytes_at[old.offset()];
    }
    ASSIGN_OR_RETURN(entry->layout,
                     Layout::Strided(old.dtype(), old.shape(), old.strides(), offset));
  }
  ASSIGN_OR_RETURN(BundleTable table, Of(std::move(entries)));
  table.untrusted_ = untrusted_;
  return table;
}

void BundleTable::MakeHash() {
  hash_ = absl::HashOf(entries_.size(), untrusted_);
  for (const auto& [key, layout] : entries_) {
    hash_ = absl::HashOf(hash_, key, layout.dtype(), layout.shape(), layout.offset());
  }
}

const Layout* BundleTable::Find(absl::string_view key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? found->second : nullptr;
}

}  // namespace bufsrv
