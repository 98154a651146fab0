#include "client/cpp/channel/mapped_ring.h"

namespace bufsrv::internal {

absl::StatusOr<std::shared_ptr<MappedRing>> MappedRing::Open(const Attachment& attachment,
                                                             const v1::Ring& facts,
                                                             const Interruption& interruption) {
  ASSIGN_OR_RETURN(
      std::shared_ptr<Region> page,
      attachment.MapPage(facts.page(), ring::Ring::BytesFor(facts.slots()), interruption));
  if (page == nullptr) return nullptr;
  return std::make_shared<MappedRing>(attachment, std::move(page), facts);
}

MappedRing::MappedRing(const Attachment& attachment, std::shared_ptr<Region> page,
                       const v1::Ring& facts)
    : id_(attachment.session().connection().daemon_id(), facts.page()),
      channel_(attachment.page()),
      page_(std::move(page)),
      ring_(*channel_, page_->data(), facts.slots(), attachment.mode()),
      mapping_(attachment.is_reader() && attachment.mode() != Mode::kQueue ? Mapping::kBothWays
                                                                           : Mapping::kAsHolder),
      holds_(facts.slots()) {}

bool MappedRing::IsCurrent(int slot) const {
  return holds_[slot] != nullptr && holds_[slot]->buffer_id == ring_.slot(slot).buffer.Load();
}

absl::Status MappedRing::HoldSlots(Session& session, const Interruption& interruption) {
  for (int slot = 0; slot < ring_.slots(); ++slot) {
    const uint64_t id = ring_.slot(slot).buffer.Load();
    if (id == 0 || HoldOf(slot) != nullptr) continue;
    const absl::StatusOr<Buffer> buffer = RequestSlot(session, id, interruption, mapping_);
    if (absl::IsNotFound(buffer.status())) {
      if (ring_.header().gone.Load() != 0) break;
      if (ring_.slot(slot).buffer.Load() != id) continue;
    }
    RETURN_IF_ERROR(buffer.status());
    OwnerOf(*buffer)->used_by_library = true;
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

void MappedRing::GiveBack(int seat, int slot, bool seen) {
  MutexLock lock(&mutex_);
  ring::GiveBack(ring_, seat, slot, seen);
}

int MappedRing::CountFailure(int slot, uint64_t sequence) {
  MutexLock lock(&mutex_);
  auto& [counted, count] = failures_[slot];
  if (std::exchange(counted, sequence) != sequence) count = 0;
  return ++count;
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
