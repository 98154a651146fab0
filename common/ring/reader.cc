#include "common/ring/reader.h"

#include <algorithm>

namespace bufsrv::ring {
namespace {

// Applies `change` to the slot's claim while the reader in `seat` has it, and returns whether that
// stored anything. The daemon and the reader's own threads may race here, but each changes a claim
// only once.
template <typename Change>
bool ChangeClaim(const Ring& ring, int seat, int index, Change change) {
  Word& word = ring.slot(index).claim;
  for (int round = 0; round < 4; ++round) {
    const Claim old = Claim::Unpack(word.Load());
    Claim claim = old;
    if (claim.seat != seat || !change(claim)) return false;
    if (word.Replace(old.Pack(), claim.Pack())) return true;
  }
  return false;
}

bool IsAtWorkOn(const Ring& ring, int index, Claim claim) {
  return claim.is_idle == 0 && claim.MayReturn(ring.hold(claim.seat, index).Load());
}

}  // namespace

Offer Reader::Peek(bool writer_lost) {
  if (ring_.mode() == Mode::kLatest) {
    const Offer offer = PeekNewest();
    return writer_lost && offer.outlook == Outlook::kPending ? Offer() : offer;
  }
  for (int round = 0; round <= ring_.slots(); ++round) {
    const Offer offer = ring_.mode() == Mode::kQueue ? PeekQueue() : PeekNext();
    if (!writer_lost || offer.outlook != Outlook::kPending || offer.slot < 0) return offer;
    if (!Take(offer)) continue;
    ring_.hold(seat_, offer.slot).Store(kOpen);
    if (ring_.mode() == Mode::kQueue) Acknowledge(ring_, seat_, offer.slot);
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
    const Claim claim = Claim::Unpack(ring_.slot(index).claim.Load());
    if (claim.state != Claim::kReturned) continue;
    if (claim.seat == seat_ && AnotherWaits()) {
      if (oldest.slot < 0) oldest.outlook = Outlook::kPending;
      continue;
    }
    const Offer offer = Inspect(index, ring_.slot(index).number.Load() - 1, claim);
    if (oldest.slot < 0 || offer.stamp < oldest.stamp) oldest = offer;
  }
  if (oldest.outlook == Outlook::kNothing) returns_seen_ = returns;
  return oldest;
}

Offer Reader::PeekQueue() {
  const Offer returned = PeekReturned();
  const Offer waiting = PeekWaiting();
  if (waiting.slot < 0) return returned;
  if (returned.outlook != Outlook::kReady) return waiting;
  return waiting.outlook == Outlook::kReady && waiting.stamp < returned.stamp ? waiting : returned;
}

Offer Reader::PeekWaiting() {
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
    claim.is_idle = 0;
    if (claim.deliveries < Claim::kMostDeliveries) ++claim.deliveries;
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

bool Reader::IsShared(const Offer& taken) const {
  if (ring_.mode() != Mode::kBroadcast) return ring_.mode() == Mode::kLatest;
  bool shared = std::popcount(ring_.slot(taken.slot).claim.Load()) > 1;
  // A reader that attaches while the frame is published may get it too. Its cursor comes before its
  // hold, as for the writer.
  const Seats attached = ring_.channel().attached.Load();
  ForEachSeat(ring_.channel().seated.Load() & ~Only(seat_), [&](int seat) {
    shared = shared ||
             ((attached & Only(seat)) != 0 && ring_.cursor(seat).Load() <= taken.sequence) ||
             ring_.hold(seat, taken.slot).Load() != kOpen;
  });
  return shared;
}

Outlook Reader::AwaitOthers() const {
  Outlook outlook = Outlook::kReady;
  for (int index = 0; index < ring_.slots(); ++index) {
    const Word& word = ring_.slot(index).claim;
    const Claim claim = Claim::Unpack(word.Load());
    if (claim.seat != seat_ && IsAtWorkOn(ring_, index, claim)) {
      if (claim.state != Claim::kTaken) return Outlook::kPending;
      outlook = Outlook::kNothing;
    } else if (claim.state == Claim::kReturned || word.Load() != claim.Pack()) {
      return Outlook::kPending;  // A return changes the claim, and then opens the gate.
    }
  }
  return outlook;
}

Seats Reader::AtWork() const {
  Seats seats = 0;
  for (int index = 0; index < ring_.slots(); ++index) {
    const Claim claim = Claim::Unpack(ring_.slot(index).claim.Load());
    if (IsAtWorkOn(ring_, index, claim)) seats |= Only(claim.seat);
  }
  return seats;
}

void Reader::BecomeIdle() {
  bool changed = false;
  for (int index = 0; index < ring_.slots(); ++index) {
    changed |= ChangeClaim(ring_, seat_, index, [&](Claim& claim) {
      const bool was_at_work = IsAtWorkOn(ring_, index, claim);
      claim.is_idle = 1;
      return was_at_work;
    });
  }
  if (!changed) return;
  ring_.header().room.Ring();  // The writer may have failed to reclaim a slot meanwhile.
  ring_.channel().frames.Ring();
}

void Acknowledge(const Ring& ring, int seat, int index, bool is_idle) {
  ChangeClaim(ring, seat, index, [&](Claim& claim) {
    const bool is_taken = claim.state == Claim::kTaken;
    claim.state = Claim::kAcknowledged;
    if (is_idle) claim.is_idle = 1;
    return is_taken;
  });
  ring.header().room.Ring();
  if (ring.header().ended.Load() != 0) ring.channel().frames.Ring();
}

void GiveBack(const Ring& ring, int seat, int index, bool seen) {
  Slot& slot = ring.slot(index);
  const uint64_t hold = ring.hold(seat, index).Load();
  if (hold != kOpen) slot.tainted.Store(1);
  // The claim before the gate, since an open gate would complete an acknowledgement.
  const auto give_back = [&](Claim& claim) {
    if (!claim.MayReturn(hold)) return false;
    claim.state = Claim::kReturned;
    if (seen) slot.stamp.Store(ring.channel().stamps.Increment());
    return true;
  };
  if (ring.mode() == Mode::kQueue) ChangeClaim(ring, seat, index, give_back);
  ring.header().returns.Increment();
  ring.hold(seat, index).Store(kOpen);
  ring.header().room.Ring();
  ring.channel().frames.Ring();
}

}  // namespace bufsrv::ring
