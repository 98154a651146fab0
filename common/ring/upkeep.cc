#include "common/ring/upkeep.h"

#include <algorithm>
#include <map>

#include "common/ring/reader.h"

namespace bufsrv::ring {
namespace {

bool IsWaiting(Assignment assignment, uint64_t head) {
  // A writer that is killed while it publishes leaves an assignment for the frame at the head.
  return assignment.state == Assignment::kReturned ||
         (assignment.state == Assignment::kWaiting &&
          assignment.sequence != Assignment{.sequence = head}.sequence);
}

// Whether the reader in `seat` has the slot's memory, or has yet to acknowledge its frame.
bool Uses(const Ring& ring, int seat, int index) {
  if (ring.reading(seat, index).Load() != kOpen) return true;
  const Assignment assignment = Assignment::Unpack(ring.slot(index).assignment.Load());
  return ring.mode() == Mode::kQueue && assignment.state == Assignment::kTaken &&
         assignment.seat == seat;
}

}  // namespace

void Seating::Prepare(const Ring& ring) const {
  ring.header().floor.Store(attached_ == 0 ? 0 : kNoFloor);
}

int Seating::Attach(std::span<const Ring> rings, int pid) {
  const int seat = std::countr_one(seated_);
  const bool first = attached_ == 0;
  // While a cursor is 0 the writer reuses no slot, so no frame is overwritten between the load of
  // `head` and the store of the cursor below.
  for (const Ring& ring : rings) ring.cursor(seat).Store(0);
  page_.pids[seat].Store(pid);
  page_.waiting[seat].Store(0);
  page_.seated.Store(seated_ |= Only(seat));
  page_.attached.Store(attached_ |= Only(seat));
  for (const Ring& ring : rings) {
    RingHeader& header = ring.header();
    uint64_t cursor = header.head.Load();
    const bool has_newest = ring.mode() == Mode::kLatest && header.ended.Load() == 0 && cursor > 0;
    if (has_newest) --cursor;
    ring.cursor(seat).Store(first ? std::min(cursor, header.floor.Load()) : cursor);
    header.floor.Store(kNoFloor);
    header.room.Ring();
  }
  return seat;
}

void Seating::Detach(std::span<const Ring> rings, int seat, bool keep_frames) {
  attached_ &= ~Only(seat);
  for (const Ring& ring : attached_ == 0 ? rings : std::span<const Ring>()) {
    ring.header().floor.Store(0);  // as with a cursor in Attach()
    ring.header().floor.Store((keep_frames ? ring.cursor(seat) : ring.header().head).Load());
  }
  page_.attached.Store(attached_);
  for (const Ring& ring : rings) ring.header().room.Ring();
}

void Seating::Repair(std::span<const Ring> rings, int seat) {
  for (const Ring& ring : rings) {
    std::multimap<uint64_t, int> in_use;  // by number, so that they return in their order
    for (int index = 0; index < ring.slots(); ++index) {
      if (Uses(ring, seat, index)) in_use.emplace(ring.slot(index).number.Load(), index);
    }
    for (const auto& [number, index] : in_use) GiveBack(ring, seat, index);
    ring.header().returns.Increment();  // The reader may have died in its own GiveBack().
    ring.header().room.RingAgain();
    ring.channel().frames.RingAgain();
  }
}

void Seating::Vacate(int seat) { page_.seated.Store(seated_ &= ~Only(seat)); }

int Backlog(const Ring& ring, int seat) {
  const uint64_t head = ring.header().head.Load();
  if (ring.mode() != Mode::kQueue) {
    const uint64_t first = (seat < 0 ? ring.header().floor : ring.cursor(seat)).Load();
    return static_cast<int>(std::min<uint64_t>(head - std::min(head, first), ring.slots()));
  }
  int waiting = 0;
  for (int index = 0; index < ring.slots(); ++index) {
    waiting += IsWaiting(Assignment::Unpack(ring.slot(index).assignment.Load()), head) ? 1 : 0;
  }
  return waiting;
}

int SlotsInUse(const Ring& ring, int seat) {
  int in_use = 0;
  for (int index = 0; index < ring.slots(); ++index) {
    in_use += Uses(ring, seat, index) ? 1 : 0;
  }
  return in_use;
}

bool Seating::IsNeeded(const Ring& ring, int index) const {
  const Slot& slot = ring.slot(index);
  if (ring.mode() == Mode::kQueue) {
    const Assignment assignment = Assignment::Unpack(slot.assignment.Load());
    return IsWaiting(assignment, ring.header().head.Load()) ||
           assignment.MayReturn(ring.reading(assignment.seat, index).Load()) ||
           slot.assignment.Load() != assignment.Pack();
  }
  uint64_t first_owed = ring.header().floor.Load();
  ForEachSeat(attached_,
              [&](int seat) { first_owed = std::min(first_owed, ring.cursor(seat).Load()); });
  if (const uint64_t head = ring.header().head.Load(); ring.mode() == Mode::kLatest && head > 0) {
    // No reader takes a frame once a newer one is finished.
    const Slot& newest = ring.slot(ring.SlotOf(head - 1));
    if (newest.number.Load() == head && newest.written.Load() == kOpen) {
      first_owed = std::max(first_owed, head - 1);
    }
  }
  return slot.number.Load() > first_owed;
}

bool Seating::IsConsumed(const Ring& ring) const {
  if (ring.mode() != Mode::kQueue) {
    int backlog = Backlog(ring);
    ForEachSeat(attached_, [&](int seat) { backlog += Backlog(ring, seat); });
    return backlog == 0;
  }
  for (int index = 0; index < ring.slots(); ++index) {
    if (IsNeeded(ring, index)) return false;
  }
  return true;
}

}  // namespace bufsrv::ring
