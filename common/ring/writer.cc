#include "common/ring/writer.h"

#include <algorithm>

namespace bufsrv::ring {

Writer::Vacancy Writer::Acquire() {
  saw_pending_ = false;
  const int index = ring_.mode() == Mode::kLatest ? FindOldest() : FindConsumed();
  if (index < 0) return {saw_pending_ ? Readiness::kPending : Readiness::kNothing, -1};
  ring_.slot(index).lent.Store(kClosed);
  return {Readiness::kReady, last_ = index};
}

uint64_t Writer::Publish(int index) {
  Slot& slot = ring_.slot(index);
  slot.stamp.Store(ring_.channel().stamps.Increment());
  slot.number.Store(head_ + 1);
  if (ring_.mode() == Mode::kQueue) {
    slot.assignment.Store(Assignment{.state = Assignment::kWaiting, .sequence = head_}.Pack());
  } else if (ring_.mode() == Mode::kBroadcast) {
    slot.assignment.Store(ring_.channel().attached.Load());
  }
  ring_.slot(static_cast<int>(head_ % ring_.slots())).order.Store(index);
  ring_.header().head.Store(head_ + 1);
  return head_++;
}

uint64_t Writer::FirstOwed() const {
  // Load the floor first: the daemon lifts it only after it has attached the reader that replaces
  // it.
  uint64_t first = ring_.header().floor.Load();
  ForEachSeat(ring_.channel().attached.Load(),
              [&](int seat) { first = std::min(first, ring_.cursor(seat).Load()); });
  return first;
}

bool Writer::Passes(const Word& gate) {
  const uint64_t value = gate.Load();
  if (boards_.IsOpen(value)) return true;
  saw_pending_ |= IsPending(value);
  return false;
}

bool Writer::IsOursToWrite(int index) {
  return Passes(ring_.slot(index).lent) && Passes(ring_.slot(index).written);
}

bool Writer::HasNoReader(int index) {
  bool unused = true;
  ForEachSeat(ring_.channel().seated.Load(),
              [&](int seat) { unused = unused && Passes(ring_.reading(seat, index)); });
  return unused;
}

int Writer::FindConsumed() {
  const bool queue = ring_.mode() == Mode::kQueue;
  // Load cursors before gates: a reader closes its gate, and then moves its cursor.
  const uint64_t first_owed = queue ? 0 : FirstOwed();
  for (int i = 1; i <= ring_.slots(); ++i) {
    const int index = (last_ + i) % ring_.slots();
    if (queue ? TryFree(index)
              : ring_.slot(index).number.Load() <= first_owed && IsOursToWrite(index) &&
                    HasNoReader(index)) {
      return index;
    }
  }
  return -1;
}

bool Writer::TryFree(int index) {
  Word& word = ring_.slot(index).assignment;
  const Assignment assignment = Assignment::Unpack(word.Load());
  if (assignment.state == Assignment::kFree) return IsOursToWrite(index);
  // The `reading` gate also opens when the reader dies before its GPU work has ended. The daemon
  // has then returned the frame to the queue, which changes the assignment, so Replace() fails.
  return assignment.state == Assignment::kAcknowledged && IsOursToWrite(index) &&
         Passes(ring_.reading(assignment.seat, index)) &&
         word.Replace(assignment.Pack(), Assignment().Pack());
}

int Writer::FindOldest() {
  // Each round that fails has seen a reader take a slot.
  for (int round = 0; round <= ring_.slots(); ++round) {
    int oldest = -1;
    uint64_t oldest_number = 0;
    uint64_t newest_finished = 0;
    bool unfinished = false;
    for (int index = 0; index < ring_.slots(); ++index) {
      const uint64_t number = ring_.slot(index).number.Load();
      if (!Passes(ring_.slot(index).written)) {
        unfinished = true;
        continue;
      }
      newest_finished = std::max(newest_finished, number);
      if ((oldest < 0 || number < oldest_number) && Passes(ring_.slot(index).lent) &&
          HasNoReader(index)) {
        oldest = index;
        oldest_number = number;
      }
    }
    if (oldest < 0 || oldest_number == 0) return oldest;
    // A writer that ran ahead of its GPU would otherwise overwrite each frame as it finished.
    if (unfinished && oldest_number == newest_finished) return -1;

    // A reader closes its gate and then loads `number`. This does the reverse, so either the reader
    // sees the 0 or the writer sees the closed gate.
    ring_.slot(oldest).number.Store(0);
    if (HasNoReader(oldest)) return oldest;
    ring_.slot(oldest).number.Store(oldest_number);
    ring_.channel().frames.Ring();
  }
  saw_pending_ = true;  // so that the caller looks again
  return -1;
}

}  // namespace bufsrv::ring
