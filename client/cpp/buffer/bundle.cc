#include "bufsrv/bundle.h"

#include "client/cpp/buffer/follower.h"
#include "client/cpp/buffer/sharing.h"
#include "common/core/bundle_table.h"
#include "common/util/text.h"

namespace bufsrv {

Bundle internal::MakeBundle(Buffer bytes, std::shared_ptr<const BundleTable> table) {
  if (table->untrusted() && OwnerOf(bytes) != nullptr) OwnerOf(bytes)->is_untrusted = true;
  return Access::Make<Bundle>(std::move(bytes), std::move(table));
}

absl::StatusOr<Bundle> Bundle::Open(const std::string& reference) {
  return Annotate("opening a reference",
                  internal::Only<Bundle>(internal::OpenReference(reference)));
}

absl::StatusOr<uint64_t> Bundle::Publish(const std::string& name, const Metadata& metadata,
                                         Stream stream) {
  return internal::Publish(bytes_, internal::Part::kBundle, name, metadata, stream);
}

absl::StatusOr<std::string> Bundle::Share(Stream stream, int64_t opens) const {
  ASSIGN_OR_RETURN(const Buffer settled, internal::Follower::Settle(bytes_));
  return internal::Share(settled, internal::Part::kBundle, stream, opens);
}

size_t Bundle::size() const { return table_->entries().size(); }

const std::string& Bundle::key(size_t index) const { return table_->entries()[index].key; }

bool Bundle::contains(const std::string& key) const { return table_->Find(key) != nullptr; }

absl::StatusOr<Buffer> Bundle::Get(const std::string& key) const {
  internal::Follower* const follower = internal::FollowerOf(bytes_);
  const auto newer = follower != nullptr && key == kPickleKey ? follower->table() : nullptr;
  const Layout* layout = (newer != nullptr ? newer : table_)->Find(key);
  if (layout == nullptr) return absl::NotFoundError("the bundle has no key " + Quote(key));
  return internal::WithLayout(bytes_, *layout);
}

}  // namespace bufsrv
