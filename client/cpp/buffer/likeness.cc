#include "client/cpp/buffer/likeness.h"

#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::internal {
namespace {

absl::Status ElementsDiffer(const std::string& what, const Layout& own, const Layout& next) {
  return Invalid(what, " is ", DTypeName(next.dtype()), FormatDims(next.shape()), ", and was ",
                 DTypeName(own.dtype()), FormatDims(own.shape()));
}

bool HaveSameElements(const Layout& own, const Layout& next) {
  return own.dtype() == next.dtype() && own.shape() == next.shape();
}

// Null if there is none.
const std::string* FindNewKey(const BundleTable& own, const BundleTable& next) {
  for (const auto& [key, layout] : next.entries()) {
    if (own.Find(key) == nullptr) return &key;
  }
  return nullptr;
}

// For two tables with the same keys, some of whose offsets differ.
absl::Status ExplainOffsets(const BundleTable& own, const BundleTable& next) {
  // The first key at each offset, in the order of `own`.
  absl::flat_hash_map<int64_t, const std::string*> own_firsts;
  absl::flat_hash_map<int64_t, const std::string*> next_firsts;
  for (const auto& [key, layout] : own.entries()) {
    if (layout.nbytes() == 0) continue;
    const std::string* const was = own_firsts.try_emplace(layout.offset(), &key).first->second;
    const std::string* const is =
        next_firsts.try_emplace(next.Find(key)->offset(), &key).first->second;
    if (was == is) continue;
    if (is == &key) return Invalid(Quote(key), " is no longer tied to ", Quote(*was));
    return Invalid(Quote(key), " is tied to ", Quote(*is), ", and was not");
  }
  return Invalid("its arrays lie in another order");
}

}  // namespace

absl::Status CheckAlike(const Layout& own, const Layout& next) {
  if (!HaveSameElements(own, next)) return ElementsDiffer("the array", own, next);
  if (own == next) return absl::OkStatus();
  return Invalid("it is another view of its buffer, with the strides ", FormatDims(next.strides()),
                 " and the offset ", next.offset());
}

absl::Status CheckAlike(const BundleTable& own, const BundleTable& next) {
  if (&own == &next) return absl::OkStatus();
  if (const bool was_packed = own.Find(kPickleKey) != nullptr;
      was_packed != (next.Find(kPickleKey) != nullptr)) {
    return Invalid(was_packed ? "it is not a packed object, and was"
                              : "it is a packed object, and was not");
  }
  bool has_moved = false;
  for (const auto& [key, layout] : own.entries()) {
    const Layout* const found = next.Find(key);
    if (found == nullptr) {
      const std::string* const instead = FindNewKey(own, next);
      return Invalid("it has no ", Quote(key),
                     instead != nullptr ? ", and has " + Quote(*instead) : "");
    }
    if (key != kPickleKey && !HaveSameElements(layout, *found)) {
      return ElementsDiffer(Quote(key), layout, *found);
    }
    has_moved |= layout.nbytes() > 0 && layout.offset() != found->offset();
  }
  if (const std::string* const key = FindNewKey(own, next)) return Invalid(Quote(*key), " is new");
  return has_moved ? ExplainOffsets(own, next) : absl::OkStatus();
}

}  // namespace bufsrv::internal
