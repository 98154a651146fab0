#include "client/cpp/buffer/address_index.h"

#include "absl/container/btree_map.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {
namespace {

struct AddressIndex {
  static AddressIndex& Get() {
    static auto* const index = new AddressIndex;
    return *index;
  }

  Mutex mutex;  // held across fork()
  absl::btree_map<IndexedRange::Key, std::weak_ptr<Owner>> owners ABSL_GUARDED_BY(mutex);
};

}  // namespace

IndexedRange::IndexedRange(const std::shared_ptr<Owner>& owner, const std::byte* base,
                           int64_t bytes)
    : key_(reinterpret_cast<uintptr_t>(base), reinterpret_cast<uintptr_t>(base + bytes), this) {
  AddressIndex& index = AddressIndex::Get();
  MutexLock lock(&index.mutex);
  index.owners.emplace(key_, owner);
}

IndexedRange::~IndexedRange() {
  AddressIndex& index = AddressIndex::Get();
  MutexLock lock(&index.mutex);
  index.owners.erase(key_);
}

std::optional<IndexedRange::Found> IndexedRange::Find(const void* address, int64_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(address);
  AddressIndex& index = AddressIndex::Get();
  MutexLock lock(&index.mutex);
  for (auto next = index.owners.lower_bound({first + 1, 0, nullptr});
       next != index.owners.begin();) {
    const auto [begin, end, unique] = (--next)->first;
    if (first + bytes > end) break;
    if (std::shared_ptr<Owner> owner = next->second.lock()) {
      return Found{std::move(owner),
                   static_cast<std::byte*>(const_cast<void*>(address)) - (first - begin)};
    }
  }
  return std::nullopt;
}

void IndexedRange::BeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS { AddressIndex::Get().mutex.Lock(); }

void IndexedRange::AfterFork() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  AddressIndex::Get().mutex.Unlock();
}

}  // namespace bufsrv::internal
