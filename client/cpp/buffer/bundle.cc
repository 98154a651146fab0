#include "bufsrv/bundle.h"

#include "client/cpp/buffer/follower.h"
#include "client/cpp/buffer/sharing.h"
#include "common/core/bundle_table.h"
#include "common/util/text.h"

namespace bufsrv {

std::shared_ptr<const BundleTable> internal::CurrentTableOf(const Bundle& bundle) {
  const Follower* const follower = FollowerOf(bundle.bytes());
  const auto newer = follower != nullptr ? follower->table() : nullptr;
  return newer != nullptr ? newer : bundle.*Access::kTable;
}

absl::StatusOr<Bundle> Bundle::Open(const std::string& reference) {
  return Annotate("opening a reference",
                  internal::Only<Bundle>(internal::OpenReference(reference)));
}

absl::StatusOr<uint64_t> Bundle::Publish(const std::string& name, const Metadata& metadata,
                                         Stream stream) {
  return internal::Publish(bytes_, internal::Part::kBundle, name, metadata, stream);
}

absl::StatusOr<std::string> Bundle::Share(Stream stream) const {
  return internal::Share(bytes_, internal::Part::kBundle, stream);
}

size_t Bundle::size() const { return table_->entries().size(); }

const std::string& Bundle::key(size_t index) const { return table_->entries()[index].key; }

bool Bundle::contains(const std::string& key) const { return table_->Find(key) != nullptr; }

absl::StatusOr<Buffer> Bundle::Get(const std::string& key) const {
  const auto table = key == kPickleKey ? internal::CurrentTableOf(*this) : table_;
  const Layout* layout = table->Find(key);
  if (layout == nullptr) return absl::NotFoundError("the bundle has no key " + Quote(key));
  return internal::WithLayout(bytes_, *layout);
}

}  // namespace bufsrv
