#include "common/contents.h"

#include "common/status.h"
#include "common/text.h"

namespace bufsrv {

absl::Status CheckArrayCount(size_t count) {
  if (count <= kMaxBundleArrays) return absl::OkStatus();
  return Invalid("there are ", count, " arrays or more, and the limit for a bundle is ",
                 kMaxBundleArrays);
}

absl::StatusOr<Contents> Contents::Of(std::vector<Entry> entries) {
  RETURN_IF_ERROR(CheckArrayCount(entries.size()));
  Contents contents;
  contents.entries_ = std::move(entries);
  contents.by_key_.reserve(contents.entries_.size());
  for (const auto& [key, layout] : contents.entries_) {
    RETURN_IF_ERROR(Annotate("a key", CheckName(key)));
    if (!layout.IsContiguous() || layout.offset() < 0 || layout.offset() % kBufferAlignment != 0) {
      return Invalid(Quote(key), " is not in C order at a multiple of ", kBufferAlignment,
                     " bytes");
    }
    if (!contents.by_key_.emplace(key, &layout).second) {
      return Invalid("the key ", Quote(key), " comes twice");
    }
    contents.bytes_ = std::max(contents.bytes_, layout.extent().end);
  }
  return contents;
}

absl::StatusOr<Contents> Contents::Pack(absl::Span<const Field> fields,
                                        absl::Span<const size_t> same_as) {
  std::vector<Entry> entries;
  entries.reserve(fields.size());
  int64_t end = 0;
  for (const Field& field : fields) {
    const size_t index = entries.size();
    const bool tied = index < same_as.size() && same_as[index] < index;
    absl::StatusOr<Layout> layout = Layout::Contiguous(field.dtype, field.shape);
    if (layout.ok()) {
      layout =
          Layout::Strided(field.dtype, field.shape, layout->strides(),
                          tied ? entries[same_as[index]].layout.offset() : RoundUpToAlignment(end));
    }
    if (!layout.ok()) return Annotate(Quote(field.key), layout.status());
    end = std::max(end, layout->extent().end);
    entries.push_back({field.key, *std::move(layout)});
  }
  return Of(std::move(entries));
}

const Layout* Contents::Find(absl::string_view key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? found->second : nullptr;
}

}  // namespace bufsrv
