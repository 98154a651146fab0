#ifndef BUFSRV_COMMON_UTIL_WEAK_MAP_H_
#define BUFSRV_COMMON_UTIL_WEAK_MAP_H_

#include <cstddef>
#include <memory>

#include "absl/container/flat_hash_map.h"

namespace bufsrv {

// Finds objects by key without keeping them alive. Its size stays in proportion to the most that
// were alive at once. Not thread-safe.
template <typename Key, typename T>
class WeakMap {
 public:
  // Null if the key has no object, or that has been destroyed.
  std::shared_ptr<T> Find(const Key& key) const {
    const auto found = objects_.find(key);
    return found != objects_.end() ? found->second.lock() : nullptr;
  }

  void Set(const Key& key, const std::shared_ptr<T>& object) {
    if (objects_.size() >= prune_at_) {
      absl::erase_if(objects_, [](const auto& entry) { return entry.second.expired(); });
      prune_at_ = 2 * objects_.size() + 64;
    }
    objects_[key] = object;
  }

 private:
  absl::flat_hash_map<Key, std::weak_ptr<T>> objects_;
  size_t prune_at_ = 0;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_WEAK_MAP_H_
