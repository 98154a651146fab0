#include "bufsrv/bundle.h"

#include "client/cpp/access.h"
#include "common/contents.h"
#include "common/text.h"

namespace bufsrv {

size_t Bundle::size() const { return contents_->entries().size(); }

const std::string& Bundle::key(size_t index) const { return contents_->entries()[index].key; }

bool Bundle::contains(const std::string& key) const { return contents_->Find(key) != nullptr; }

absl::StatusOr<Buffer> Bundle::Get(const std::string& key) const {
  const Layout* layout = contents_->Find(key);
  if (layout == nullptr) return absl::NotFoundError("the bundle has no key " + Quote(key));
  return internal::Access::WithLayout(bytes_, *layout);
}

}  // namespace bufsrv
