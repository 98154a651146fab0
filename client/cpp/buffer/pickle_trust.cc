#include "client/cpp/buffer/pickle_trust.h"

#include <algorithm>

#include "client/cpp/buffer/follower.h"
#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {

bool IsUntrusted(const Array& array) {
  const std::shared_ptr<Owner>& owner = OwnerOf(array);
  // An array that cannot be used cannot be copied either.
  if (!array.CheckUsable().ok() || owner == nullptr || owner->hold() == nullptr) return false;
  const auto shown = owner->follower() != nullptr ? owner->follower()->table() : nullptr;
  return (shown != nullptr ? shown->untrusted() : owner->is_untrusted.load()) ||
         !owner->hold()->session->connection().is_private();
}

bool HasUntrustedPickle(const KeyedArrays& arrays) {
  return std::ranges::any_of(arrays, [](const auto& entry) {
    return entry.first == kPickleKey && IsUntrusted(entry.second);
  });
}

}  // namespace bufsrv::internal
