#include "client/cpp/call/stub_slots.h"

#include <algorithm>

namespace bufsrv::internal {

using ring::CallState;

absl::Status StubSlots::StartWatch(Watch::Look look) {
  MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(Watch watch,
                   Watch::Start({membership_->mapping(), &stub_.settled}, std::move(look)));
  watch_.emplace(std::move(watch));
  return absl::OkStatus();
}

void StubSlots::Enter(Turn& turn) {
  MutexLock lock(&mutex_);
  turn.in_line = line_.insert(line_.end(), &turn);
  if (turn.notify) ++notified_turns_;
  Admit();
}

void StubSlots::Leave(Turn& turn) {
  MutexLock lock(&mutex_);
  if (turn.notify) --notified_turns_;
  if (Slot* const slot = turn.slot.exchange(nullptr)) {
    slot->turn = nullptr;
    if (!TryFree(*slot)) withdrawn_.push_back(slot);
  } else {
    line_.erase(turn.in_line);
  }
  Admit();
}

void StubSlots::PublishBuffers(const Slot& slot) const {
  bool has_dropped = false;
  for (const ring::Side side : {ring::kHostSide, ring::kGpuSide}) {
    const uint64_t old = slot.shared->buffers[side].Load();
    if (old == IdOf(slot.buffers[side])) continue;
    slot.shared->buffers[side].Store(IdOf(slot.buffers[side]));
    has_dropped |= old != 0;
  }
  if (has_dropped) ring::AnnounceDrop(membership_->page());
}

void StubSlots::DropBuffers(Slot& slot) const {
  slot.buffers = {};
  PublishBuffers(slot);
}

void StubSlots::Trim(Slot& slot) {
  DropBuffers(slot);
  kept_bytes_ -= std::exchange(slot.kept_bytes, 0);
}

bool StubSlots::TryFree(Slot& slot) {
  const CallState::Phase phase = ring::Withdraw(*slot.shared);
  if (phase == CallState::kTaken) return false;
  PublishBuffers(slot);  // A reply that nobody has read may have had larger ones.
  kept_bytes_ -= std::exchange(slot.kept_bytes, 0);
  for (const SharedBuffer& buffer : slot.buffers) {
    if (buffer) slot.kept_bytes += buffer->nbytes();
  }
  kept_bytes_ += slot.kept_bytes;
  slot.last_used = MonotonicNow();
  const bool is_short = membership_->page().short_until.Load() > slot.last_used;
  if (phase == CallState::kLost || is_short || kept_bytes_ > kMostBytes) Trim(slot);

  request_bytes_ -= slot.request_bytes;
  stub_.in_use.Erase(slot.index);
  free_.insert(slot.kept_bytes > 0 ? free_.end() : free_.begin(), &slot);
  if (free_.size() == slots_.size()) membership_->page().busy.Erase(membership_->index());
  return true;
}

void StubSlots::Admit() {
  for (; !line_.empty(); line_.pop_front()) {
    Turn& turn = *line_.front();
    const size_t in_flight = slots_.size() - free_.size();
    if (in_flight == ring::kCallsPerStub) break;
    if (in_flight > 0 && request_bytes_ + turn.bytes > kMostBytes) break;
    if (in_flight == 0) {
      stub_.since.Store(MonotonicNow());
      membership_->page().busy.Insert(membership_->index());
    }
    if (free_.empty()) {
      const int index = static_cast<int>(slots_.size());
      free_.push_back(&slots_.emplace_back(Slot{.shared = &stub_.calls[index], .index = index}));
    }
    Slot& slot = *free_.back();
    free_.pop_back();
    stub_.in_use.Insert(slot.index);
    slot.turn = &turn;
    slot.request_bytes = turn.bytes;
    request_bytes_ += turn.bytes;
    turn.slot = &slot;
    turn.admitted.Ring();
    if (turn.notify && turn.is_awaited.exchange(false)) turn.notify();
  }
  if (watch_ && NeedsBell() && !std::exchange(hears_bell_, true)) watch_->Poke();
}

ring::Readiness StubSlots::Tend() {
  constexpr absl::Duration kLongestIdle = absl::Seconds(5);
  MutexLock lock(&mutex_);
  std::erase_if(withdrawn_,
                [this](Slot* slot) ABSL_NO_THREAD_SAFETY_ANALYSIS { return TryFree(*slot); });
  Admit();

  const bool is_over = this->is_over();
  for (const Slot& slot : slots_) {
    if (slot.turn == nullptr || !slot.turn->notify) continue;
    const bool is_settled = slot.shared->Load().is_settled();
    if (is_over || (is_settled && slot.turn->is_awaited.exchange(false))) slot.turn->notify();
  }
  if (is_over) {
    for (const Turn* const turn : line_) {
      if (turn->notify) turn->notify();
    }
  }

  const absl::Time now = MonotonicNow();
  const bool is_short = membership_->page().short_until.Load() > now;
  for (Slot* const slot : free_) {
    if (slot->kept_bytes > 0 && (is_short || now - slot->last_used > kLongestIdle)) Trim(*slot);
  }
  // A watch that is ready looks again in 100 ms, and the replies meanwhile do not wake its thread.
  hears_bell_ = NeedsBell() || (kept_bytes_ == 0 && free_.size() == slots_.size());
  return hears_bell_ ? ring::Readiness::kNothing : ring::Readiness::kReady;
}

}  // namespace bufsrv::internal
