#include "common/ring/reader.h"

#include <algorithm>

namespace bufsrv::ring {
namespace {

// Applies `change` to the slot's assignment while the reader in `seat` has it, and returns whether
// that stored anything. The daemon and the reader's own threads may race here, but each changes an
// assignment only once.
template <typename Change>
bool ChangeAssignment(const Ring& ring, int seat, int index, Change change) {
  Word& word = ring.slot(index).assignment;
  for (int round = 0; round < 4; ++round) {
    const Assignment old = Assignment::Unpack(word.Load());
    Assignment assignment = old;
    if (assignment.seat != seat || !change(assignment)) return false;
    if (word.Replace(old.Pack(), assignment.Pack())) return true;
  }
  return false;
}

bool IsAtWorkOn(const Ring& ring, int index, Assignment assignment) {
  return assignment.is_idle == 0 &&
         assignment.MayReturn(ring.reading(assignment.seat, index).Load());
}

}  // namespace

Offer Reader::Peek(bool writer_lost) {
  if (ring_.mode() == Mode::kLatest) {
    const Offer offer = PeekNewest();
    return writer_lost && offer.readiness == Readiness::kPending ? Offer() : offer;
  }
  for (int round = 0; round <= ring_.slots(); ++round) {
    const Offer offer = ring_.mode() == Mode::kQueue ? PeekQueue() : PeekNext();
    if (!writer_lost || offer.readiness != Readiness::kPending || offer.slot < 0) return offer;
    if (!Take(offer)) continue;
    ring_.reading(seat_, offer.slot).Store(kOpen);
    if (ring_.mode() == Mode::kQueue) Acknowledge(ring_, seat_, offer.slot);
  }
  return {};
}

Offer Reader::Inspect(int index, uint64_t sequence, Assignment assignment) {
  const Slot& slot = ring_.slot(index);
  const bool finished = boards_.IsOpen(slot.written.Load());
  return {finished ? Readiness::kReady : Readiness::kPending, index, sequence, slot.stamp.Load(),
          assignment};
}

Offer Reader::PeekNext() {
  const uint64_t cursor = ring_.cursor(seat_).Load();
  return cursor < ring_.header().head.Load() ? Inspect(ring_.SlotOf(cursor), cursor) : Offer();
}

bool Reader::AnotherWaits() const {
  bool waits = false;
  ForEachSeat(ring_.channel().attached.Load() & ~Only(seat_),
              [&](int seat) { waits = waits || ring_.channel().waiting[seat].Load() > epoch_; });
  return waits;
}

Offer Reader::PeekReturned() {
  const uint64_t returns = ring_.header().returns.Load();
  Offer oldest;
  if (returns == returns_seen_) return oldest;
  for (int index = 0; index < ring_.slots(); ++index) {
    const Assignment assignment = Assignment::Unpack(ring_.slot(index).assignment.Load());
    if (assignment.state != Assignment::kReturned) continue;
    if (assignment.seat == seat_ && AnotherWaits()) {
      if (oldest.slot < 0) oldest.readiness = Readiness::kPending;
      continue;
    }
    const Offer offer = Inspect(index, ring_.slot(index).number.Load() - 1, assignment);
    if (oldest.slot < 0 || offer.stamp < oldest.stamp) oldest = offer;
  }
  if (oldest.readiness == Readiness::kNothing) returns_seen_ = returns;
  return oldest;
}

Offer Reader::PeekQueue() {
  const Offer returned = PeekReturned();
  const Offer waiting = PeekWaiting();
  if (waiting.slot < 0) return returned;
  if (returned.readiness != Readiness::kReady) return waiting;
  return waiting.readiness == Readiness::kReady && waiting.stamp < returned.stamp ? waiting
                                                                                  : returned;
}

Offer Reader::PeekWaiting() {
  RingHeader& header = ring_.header();
  const uint64_t head = header.head.Load();
  // No more than `slots` frames wait, so that many rounds reach the head.
  for (int round = 0; round <= ring_.slots(); ++round) {
    const uint64_t next = header.next.Load();
    if (next >= head) break;
    const int index = ring_.SlotOf(next);
    const Assignment waiting = {.state = Assignment::kWaiting, .sequence = next};
    if (ring_.slot(index).assignment.Load() == waiting.Pack()) return Inspect(index, next, waiting);
    // The reader that took this frame may have been stopped before it advanced `next`.
    header.next.Replace(next, next + 1);
  }
  return {};
}

Offer Reader::PeekNewest() {
  const uint64_t head = ring_.header().head.Load();
  const uint64_t oldest =
      std::max(ring_.cursor(seat_).Load(), head - std::min<uint64_t>(head, ring_.slots()));
  Offer none;
  for (uint64_t number = head; number > oldest; --number) {
    const int index = ring_.SlotOf(number - 1);
    if (ring_.slot(index).number.Load() != number) continue;
    if (const Offer offer = Inspect(index, number - 1); offer.readiness == Readiness::kReady) {
      return offer;
    }
    none.readiness = Readiness::kPending;
  }
  return none;
}

bool Reader::Take(const Offer& offer) {
  Word& reading = ring_.reading(seat_, offer.slot);
  Slot& slot = ring_.slot(offer.slot);
  reading.Store(kClosed);
  bool taken = true;
  if (ring_.mode() == Mode::kQueue) {
    Assignment assignment = offer.assignment;
    assignment.state = Assignment::kTaken;
    assignment.seat = seat_;
    assignment.is_idle = 0;
    if (assignment.deliveries < Assignment::kMostDeliveries) ++assignment.deliveries;
    taken = slot.assignment.Replace(offer.assignment.Pack(), assignment.Pack());
    if (!offer.redelivered()) ring_.header().next.Replace(offer.sequence, offer.sequence + 1);
  } else {
    taken = ring_.mode() == Mode::kBroadcast || slot.number.Load() == offer.sequence + 1;
    if (taken) ring_.cursor(seat_).Store(offer.sequence + 1);
  }
  if (!taken) reading.Store(kOpen);
  return taken;
}

uint64_t Reader::SkipTo(uint64_t sequence) {
  const uint64_t cursor = ring_.cursor(seat_).Load();
  if (cursor >= sequence) return 0;
  ring_.cursor(seat_).Store(sequence);
  return sequence - cursor;
}

bool Reader::UsesEverySlot() const {
  for (int index = 0; index < ring_.slots(); ++index) {
    if (ring_.reading(seat_, index).Load() != kClosed) return false;
  }
  return true;
}

bool Reader::IsShared(const Offer& taken) const {
  if (ring_.mode() != Mode::kBroadcast) return ring_.mode() == Mode::kLatest;
  bool shared = std::popcount(ring_.slot(taken.slot).assignment.Load()) > 1;
  // A reader that attaches while the frame is published may get it too. Load its cursor before its
  // gate, as the writer does.
  const Seats attached = ring_.channel().attached.Load();
  ForEachSeat(ring_.channel().seated.Load() & ~Only(seat_), [&](int seat) {
    shared = shared ||
             ((attached & Only(seat)) != 0 && ring_.cursor(seat).Load() <= taken.sequence) ||
             ring_.reading(seat, taken.slot).Load() != kOpen;
  });
  return shared;
}

Readiness Reader::AwaitOthers() const {
  Readiness readiness = Readiness::kReady;
  for (int index = 0; index < ring_.slots(); ++index) {
    const Word& word = ring_.slot(index).assignment;
    const Assignment assignment = Assignment::Unpack(word.Load());
    if (assignment.seat != seat_ && IsAtWorkOn(ring_, index, assignment)) {
      if (assignment.state != Assignment::kTaken) return Readiness::kPending;
      readiness = Readiness::kNothing;
    } else if (assignment.state == Assignment::kReturned || word.Load() != assignment.Pack()) {
      return Readiness::kPending;  // A return changes the assignment, and then opens the gate.
    }
  }
  return readiness;
}

Seats Reader::AtWork() const {
  Seats seats = 0;
  for (int index = 0; index < ring_.slots(); ++index) {
    const Assignment assignment = Assignment::Unpack(ring_.slot(index).assignment.Load());
    if (IsAtWorkOn(ring_, index, assignment)) seats |= Only(assignment.seat);
  }
  return seats;
}

void Reader::BecomeIdle() {
  bool changed = false;
  for (int index = 0; index < ring_.slots(); ++index) {
    changed |= ChangeAssignment(ring_, seat_, index, [&](Assignment& assignment) {
      const bool was_at_work = IsAtWorkOn(ring_, index, assignment);
      assignment.is_idle = 1;
      return was_at_work;
    });
  }
  if (!changed) return;
  ring_.header().room.Ring();  // The writer may have failed to reuse a slot meanwhile.
  ring_.channel().frames.Ring();
}

void Acknowledge(const Ring& ring, int seat, int index, bool is_idle) {
  ChangeAssignment(ring, seat, index, [&](Assignment& assignment) {
    const bool is_taken = assignment.state == Assignment::kTaken;
    assignment.state = Assignment::kAcknowledged;
    if (is_idle) assignment.is_idle = 1;
    return is_taken;
  });
  ring.header().room.Ring();
  if (ring.header().ended.Load() != 0) ring.channel().frames.Ring();
}

void GiveBack(const Ring& ring, int seat, int index, bool seen) {
  Slot& slot = ring.slot(index);
  const uint64_t reading = ring.reading(seat, index).Load();
  if (reading != kOpen) slot.tainted.Store(1);
  // Change the assignment before the gate, since an open gate would complete an acknowledgement.
  const auto give_back = [&](Assignment& assignment) {
    if (!assignment.MayReturn(reading)) return false;
    assignment.state = Assignment::kReturned;
    if (seen) slot.stamp.Store(ring.channel().stamps.Increment());
    return true;
  };
  if (ring.mode() == Mode::kQueue) ChangeAssignment(ring, seat, index, give_back);
  ring.header().returns.Increment();
  ring.reading(seat, index).Store(kOpen);
  ring.header().room.Ring();
  ring.channel().frames.Ring();
}

}  // namespace bufsrv::ring
