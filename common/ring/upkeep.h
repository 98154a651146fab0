// The daemon's steps in a channel's pages. It takes one at a time, while the endpoints go on.
#ifndef BUFSRV_COMMON_RING_UPKEEP_H_
#define BUFSRV_COMMON_RING_UPKEEP_H_

#include <span>

#include "common/ring/pages.h"

namespace bufsrv::ring {

// How many frames in the ring wait for the reader; or with no seat, for the first to come. In queue
// mode, for anyone.
int Backlog(const Ring& ring, int seat = -1);
int Held(const Ring& ring, int seat);

// The daemon's own record of who is where. The page has a copy, which it never reads.
class Seating {
 public:
  explicit Seating(ChannelPage& page) : page_(page) {}

  Seats attached() const { return attached_; }
  Seats seated() const { return seated_; }

  // Makes a new ring ready for the readers that there are.
  void Prepare(const Ring& ring) const;

  // In each of these, `rings` are all the channel's.
  // Returns the new reader's seat. There is a free one.
  int Attach(std::span<const Ring> rings, int pid);
  // The reader takes no more frames, and keeps those that it holds. If it is the last, the frames
  // that it has not taken are given up, unless `keep_frames`.
  void Detach(std::span<const Ring> rings, int seat, bool keep_frames);
  // Takes back what a detached reader holds, as if it had died.
  static void Repair(std::span<const Ring> rings, int seat);
  // Frees the seat of a reader that has been repaired, and will never touch the pages again.
  void Vacate(int seat);

  // Whether no reader can take another frame from a ring whose writer has ended.
  bool IsDrained(const Ring& ring) const;

 private:
  ChannelPage& page_;
  Seats attached_ = 0;
  Seats seated_ = 0;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_UPKEEP_H_
