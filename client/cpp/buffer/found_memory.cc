#include "client/cpp/buffer/found_memory.h"

#include "client/cpp/buffer/follower.h"

namespace bufsrv::internal {

std::optional<FoundMemory> FoundMemory::At(const void* address, int64_t bytes) {
  std::optional<IndexedRange::Found> found =
      bytes > 0 ? IndexedRange::Find(address, bytes) : std::nullopt;
  if (!found) return std::nullopt;
  Owner& owner = *found->owner;
  if (owner.follower() == nullptr && owner.hold()->has_counted_views) return std::nullopt;
  // A forked child may have anything at the addresses of its parent's GPU memory.
  if (absl::IsUnavailable(owner.CheckUsable())) return std::nullopt;
  return FoundMemory(*std::move(found));
}

bool FoundMemory::is_slot() const { return !is_follower() && found_.owner->hold()->is_slot; }

absl::StatusOr<Buffer> FoundMemory::Bytes() const {
  const auto& [owner, base] = found_;
  RETURN_IF_ERROR(owner->CheckUsable());
  if (const Follower* const follower = owner->follower()) {
    ASSIGN_OR_RETURN(const Buffer version, follower->ShownVersion());
    return WithLayout(version, Layout::Contiguous(DType::kUint8, {Hold::Of(version).end}));
  }
  const Hold& hold = *owner->hold();
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(DType::kUint8, {hold.end}));
  return MakeBuffer(base, std::move(layout), hold.device, owner,
                    {.name = "", .version = 0, .metadata = {}, .durable = hold.is_durable});
}

absl::StatusOr<std::shared_ptr<Session>> FoundMemory::FindSession() const {
  ASSIGN_OR_RETURN(const Buffer bytes, Bytes());
  return SessionBeside(bytes);
}

}  // namespace bufsrv::internal
