#ifndef BUFSRV_COMMON_RING_READER_H_
#define BUFSRV_COMMON_RING_READER_H_

#include "common/ring/pages.h"

namespace bufsrv::ring {

// A frame that a reader could take, if the outlook is kReady.
struct Offer {
  Outlook outlook = Outlook::kNothing;
  int slot = 0;
  uint64_t sequence = 0;
  uint64_t stamp = 0;
  Claim claim = {};

  bool redelivered() const { return claim.state == Claim::kReturned; }
};

// One reader's side of the protocol in one ring: it finds frames and takes them. No method waits.
// Not thread-safe.
class Reader {
 public:
  Reader(Ring ring, int seat) : ring_(ring), seat_(seat) {}

  Boards& boards() { return boards_; }

  // Returns this reader's next frame, without taking it. If `writer_lost`, it skips unfinished
  // frames, which will never finish.
  Offer Peek(bool writer_lost);

  // Takes a frame that Peek() offered. Returns false if another reader took it first, or the writer
  // reclaimed its slot. On success the reader's hold gate for the slot is kHeld, and the caller
  // opens it when it has finished with the frame. The caller must ring RingHeader::room after that,
  // and also after a false return, since the writer may have seen the hold.
  bool Take(const Offer& offer);

  // In latest mode, gives up the frames before `sequence`. Returns how many that is.
  uint64_t SkipTo(uint64_t sequence);

  bool HoldsEverySlot() const;

 private:
  Offer Inspect(int index, uint64_t sequence, Claim claim = {});
  Offer PeekNext();
  Offer PeekReturned();
  Offer PeekQueue();
  Offer PeekNewest();

  const Ring ring_;
  const int seat_;
  Boards boards_;
  uint64_t returns_seen_ = 0;
};

// Returns the frame that the reader in `seat` has taken from slot `index` to the queue, unless the
// daemon has, and opens the hold gate. If its memory is still `in_use`, the slot is tainted. It
// must not overlap with a Take() for that seat.
void GiveBack(const Ring& ring, int seat, int index, bool in_use);

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_READER_H_
