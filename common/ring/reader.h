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

// One reader's steps in one ring. Not thread-safe.
class Reader {
 public:
  Reader(Ring ring, int seat) : ring_(ring), seat_(seat) {}

  Boards& boards() { return boards_; }

  // The frame that is next for this reader. A lost writer's unfinished frames are passed over.
  Offer Peek(bool writer_lost);

  // False if another endpoint was quicker. Otherwise the slot's hold is kHeld, and the caller opens
  // it when it has finished. Each time that a hold opens, the caller rings for the writer.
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

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_READER_H_
