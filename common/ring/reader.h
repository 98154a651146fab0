#ifndef BUFSRV_COMMON_RING_READER_H_
#define BUFSRV_COMMON_RING_READER_H_

#include "common/ring/pages.h"

namespace bufsrv::ring {

// A frame that a reader could take, if `readiness` is kReady.
struct Offer {
  Readiness readiness = Readiness::kNothing;
  int slot = -1;
  uint64_t sequence = 0;
  uint64_t stamp = 0;
  Assignment assignment = {};

  bool redelivered() const { return assignment.state == Assignment::kReturned; }
};

// One reader's side of the protocol in one ring: it finds frames and takes them. No method waits.
// Not thread-safe.
class Reader {
 public:
  // `epoch` is that of the ring's writer.
  Reader(Ring ring, int seat, uint64_t epoch = 0) : ring_(ring), seat_(seat), epoch_(epoch) {}

  Boards& boards() { return boards_; }

  // Returns this reader's next frame, without taking it. If `writer_lost`, it skips unfinished
  // frames, which will never finish. A frame that this reader has returned to the queue is only
  // kPending while another reader waits.
  Offer Peek(bool writer_lost);

  // Takes a frame that Peek() offered. Returns false if another reader took it first, or the writer
  // has reused its slot. On success the reader's `reading` gate for the slot is kClosed, and the
  // caller opens it when it has finished with the frame. The caller must ring RingHeader::room
  // after that, and also after a false return, since the writer may have seen the gate closed.
  bool Take(const Offer& offer);

  // In latest mode, gives up the frames before `sequence`. Returns how many that is.
  uint64_t SkipTo(uint64_t sequence);

  // Whether this reader's `reading` gate is kClosed in every slot.
  bool UsesEverySlot() const;
  // Whether another reader may get, or has got, the frame that this one has just taken.
  bool IsShared(const Offer& taken) const;

  // The rest is for the end of a queue.

  // Whether a frame may yet come: kNothing if another reader is at work on one, kPending if one has
  // returned or waits for a GPU, and kReady if neither.
  Readiness AwaitOthers() const;
  // The readers that have a frame which may yet return to the queue, and are not idle.
  Seats AtWork() const;
  // Lets the queue end for other readers, though this one has unacknowledged frames.
  void BecomeIdle();

 private:
  Offer Inspect(int index, uint64_t sequence, Assignment assignment = {});
  Offer PeekNext();
  bool AnotherWaits() const;
  Offer PeekReturned();
  Offer PeekWaiting();
  Offer PeekQueue();
  Offer PeekNewest();

  const Ring ring_;
  const int seat_;
  const uint64_t epoch_;
  Boards boards_;
  uint64_t returns_seen_ = 0;
};

// Both settle the frame that the reader in `seat` has taken from slot `index` of a queue, unless
// the daemon has returned it. Neither may overlap with a Take() for that seat.

// With `is_idle`, other readers no longer wait for GPU work on the frame.
void Acknowledge(const Ring& ring, int seat, int index, bool is_idle = false);
// Returns the frame to the queue, and opens the `reading` gate; if that was closed, the slot is
// tainted. The frame goes behind those that wait, unless the program has not `seen` it.
void GiveBack(const Ring& ring, int seat, int index, bool seen = true);

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_READER_H_
