#include "common/contents.h"

#include "common/status.h"
#include "common/text.h"

namespace bufsrv {

absl::StatusOr<Contents> Contents::Pack(absl::Span<const Field> fields) {
  Contents contents;
  contents.entries_.reserve(fields.size());
  contents.by_key_.reserve(fields.size());
  for (const Field& field : fields) {
    RETURN_IF_ERROR(Annotate("a key", CheckName(field.key)));
    absl::StatusOr<Layout> layout = Layout::Contiguous(field.dtype, field.shape);
    if (layout.ok()) {
      layout = Layout::Strided(field.dtype, field.shape, layout->strides(),
                               RoundUpToAlignment(contents.bytes_));
    }
    if (!layout.ok()) return Annotate(Quote(field.key), layout.status());
    contents.bytes_ = std::max(contents.bytes_, layout->extent().end);
    const Entry& entry = contents.entries_.emplace_back(Entry{field.key, *std::move(layout)});
    if (!contents.by_key_.emplace(entry.key, &entry.layout).second) {
      return Invalid("the key ", Quote(field.key), " comes twice");
    }
  }
  return contents;
}

const Layout* Contents::Find(absl::string_view key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? found->second : nullptr;
}

}  // namespace bufsrv
