#include "common/ring/reader.h"

#include <algorithm>

namespace bufsrv::ring {

Offer Reader::Peek(bool writer_lost) {
  if (ring_.mode() == Mode::kLatest) {
    const Offer offer = PeekNewest();
    return writer_lost && offer.outlook == Outlook::kPending ? Offer() : offer;
  }
  for (int round = 0; round <= ring_.slots(); ++round) {
    const Offer offer = ring_.mode() == Mode::kQueue ? PeekQueue() : PeekNext();
    if (!writer_lost || offer.outlook != Outlook::kPending) return offer;
    if (Take(offer)) ring_.hold(seat_, offer.slot).Store(kOpen);
  }
  return {};
}

Offer Reader::Inspect(int index, uint64_t sequence, Claim claim) {
  const Slot& slot = ring_.slot(index);
  const bool finished = boards_.IsOpen(slot.written.Load());
  return {finished ? Outlook::kReady : Outlook::kPending, index, sequence, slot.stamp.Load(),
          claim};
}

Offer Reader::PeekNext() {
  const uint64_t cursor = ring_.cursor(seat_).Load();
  return cursor < ring_.header().head.Load() ? Inspect(ring_.SlotOf(cursor), cursor) : Offer();
}

Offer Reader::PeekReturned() {
  const uint64_t returns = ring_.header().returns.Load();
  Offer oldest;
  if (returns == returns_seen_) return oldest;
  for (int index = 0; index < ring_.slots(); ++index) {
    const Claim claim = Claim::Unpack(ring_.slot(index).claim.Load());
    if (claim.state != Claim::kReturned) continue;
    const uint64_t sequence = ring_.slot(index).number.Load() - 1;
    if (oldest.outlook == Outlook::kNothing || sequence < oldest.sequence) {
      oldest = Inspect(index, sequence, claim);
    }
  }
  if (oldest.outlook == Outlook::kNothing) returns_seen_ = returns;
  return oldest;
}

Offer Reader::PeekQueue() {
  if (const Offer offer = PeekReturned(); offer.outlook != Outlook::kNothing) return offer;
  RingHeader& header = ring_.header();
  const uint64_t head = header.head.Load();
  // No more than `slots` frames wait, so that many rounds reach the head.
  for (int round = 0; round <= ring_.slots(); ++round) {
    const uint64_t next = header.next.Load();
    if (next >= head) break;
    const int index = ring_.SlotOf(next);
    const Claim waiting = {.state = Claim::kWaiting, .sequence = next};
    if (ring_.slot(index).claim.Load() == waiting.Pack()) return Inspect(index, next, waiting);
    // Whoever took it may have been stopped before it moved on.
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
    if (const Offer offer = Inspect(index, number - 1); offer.outlook == Outlook::kReady) {
      return offer;
    }
    none.outlook = Outlook::kPending;
  }
  return none;
}

bool Reader::Take(const Offer& offer) {
  Word& hold = ring_.hold(seat_, offer.slot);
  Slot& slot = ring_.slot(offer.slot);
  hold.Store(kHeld);
  bool taken = true;
  if (ring_.mode() == Mode::kQueue) {
    Claim claim = offer.claim;
    claim.state = Claim::kTaken;
    claim.seat = seat_;
    ++claim.deliveries;
    taken = slot.claim.Replace(offer.claim.Pack(), claim.Pack());
    if (!offer.redelivered()) ring_.header().next.Replace(offer.sequence, offer.sequence + 1);
  } else {
    taken = ring_.mode() == Mode::kBroadcast || slot.number.Load() == offer.sequence + 1;
    if (taken) ring_.cursor(seat_).Store(offer.sequence + 1);
  }
  if (!taken) hold.Store(kOpen);
  return taken;
}

uint64_t Reader::SkipTo(uint64_t sequence) {
  const uint64_t cursor = ring_.cursor(seat_).Load();
  if (cursor >= sequence) return 0;
  ring_.cursor(seat_).Store(sequence);
  return sequence - cursor;
}

bool Reader::HoldsEverySlot() const {
  for (int index = 0; index < ring_.slots(); ++index) {
    if (ring_.hold(seat_, index).Load() != kHeld) return false;
  }
  return true;
}

void GiveBack(const Ring& ring, int seat, int index, bool in_use) {
  Slot& slot = ring.slot(index);
  // The claim before the gate, since an open gate with our claim acknowledges the frame.
  if (const Claim claim = Claim::Unpack(slot.claim.Load());
      claim.state == Claim::kTaken && claim.seat == seat) {
    if (in_use) slot.tainted.Store(1);
    Claim returned = claim;
    returned.state = Claim::kReturned;
    slot.claim.Replace(claim.Pack(), returned.Pack());
  }
  // Whoever has the claim: the daemon may be finishing this for a reader that died in it.
  ring.header().returns.Increment();
  ring.hold(seat, index).Store(kOpen);
  ring.header().room.Ring();
  ring.channel().frames.Ring();
}

}  // namespace bufsrv::ring
