#include "client/cpp/channel/mapped_ring.h"

namespace bufsrv::internal {

absl::StatusOr<std::shared_ptr<MappedRing>> MappedRing::Open(const Attachment& attachment,
                                                             const v1::Ring& facts,
                                                             const Interruption& interruption) {
  ASSIGN_OR_RETURN(
      std::shared_ptr<Region> page,
      attachment.MapPage(facts.page(), ring::Ring::BytesFor(facts.slots()), interruption));
  if (page == nullptr) return nullptr;
  return std::make_shared<MappedRing>(attachment, std::move(page), facts.slots());
}

MappedRing::MappedRing(const Attachment& attachment, std::shared_ptr<Region> page, int slots)
    : channel_(attachment.page()),
      page_(std::move(page)),
      ring_(*channel_, page_->data(), slots, attachment.mode()),
      holds_(slots) {}

bool MappedRing::IsCurrent(int slot) const {
  return holds_[slot] != nullptr && holds_[slot]->buffer_id == ring_.slot(slot).buffer.Load();
}

absl::Status MappedRing::HoldSlots(Session& session, const Interruption& interruption) {
  for (int slot = 0; slot < ring_.slots(); ++slot) {
    const uint64_t id = ring_.slot(slot).buffer.Load();
    if (id == 0 || HoldOf(slot) != nullptr) continue;
    v1::OpenRequest request;
    request.mutable_source()->set_id(id);
    const absl::StatusOr<Buffer> buffer = RequestOpen(session, std::move(request), interruption);
    if (absl::IsNotFound(buffer.status())) {
      if (ring_.header().gone.Load() != 0) break;
      if (ring_.slot(slot).buffer.Load() != id) continue;
    }
    RETURN_IF_ERROR(buffer.status());
    OwnerOf(*buffer)->used_by_library = true;
    Hold::Of(*buffer).is_slot = true;
    std::shared_ptr<const Hold> hold(OwnerOf(*buffer), &Hold::Of(*buffer));
    MutexLock lock(&mutex_);
    if (!finished_ && !IsCurrent(slot)) holds_[slot].swap(hold);  // The old goes after the lock.
  }
  return absl::OkStatus();
}

std::shared_ptr<const Hold> MappedRing::HoldOf(int slot) {
  MutexLock lock(&mutex_);
  return IsCurrent(slot) ? holds_[slot] : nullptr;
}

void MappedRing::Forget(int slot) {
  std::shared_ptr<const Hold> dropped;  // after the lock
  MutexLock lock(&mutex_);
  dropped.swap(holds_[slot]);
}

bool MappedRing::Take(ring::Reader& reader, const ring::Offer& offer) {
  MutexLock lock(&mutex_);
  return reader.Take(offer);
}

void MappedRing::GiveBack(int seat, int slot, Return how) {
  MutexLock lock(&mutex_);
  if (how.seen) {
    auto& [number, count] = failures_[slot];
    const uint64_t failed = ring_.slot(slot).number.Load();
    count = std::exchange(number, failed) == failed ? count + 1 : 1;
  }
  ring::GiveBack(ring_, seat, slot, how.in_use);
}

int MappedRing::FailuresOn(const ring::Offer& offer) {
  MutexLock lock(&mutex_);
  const auto found = failures_.find(offer.slot);
  if (found == failures_.end()) return 0;
  const auto [number, count] = found->second;
  return number == offer.sequence + 1 ? count : 0;
}

void MappedRing::Prune(bool all) {
  std::vector<std::shared_ptr<const Hold>> dropped;  // after the lock
  MutexLock lock(&mutex_);
  finished_ |= all || ring_.header().gone.Load() != 0;
  for (int slot = 0; slot < ring_.slots(); ++slot) {
    if (finished_ || !IsCurrent(slot)) dropped.push_back(std::move(holds_[slot]));
  }
}

}  // namespace bufsrv::internal
