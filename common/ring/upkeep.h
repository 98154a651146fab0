// The daemon's side of the ring protocol: attaching and detaching readers, and repairing after a
// death. The daemon makes one such change at a time, while writers and readers keep running.
#ifndef BUFSRV_COMMON_RING_UPKEEP_H_
#define BUFSRV_COMMON_RING_UPKEEP_H_

#include <span>

#include "common/ring/pages.h"

namespace bufsrv::ring {

// How many of the ring's frames wait for the reader in `seat`; with no seat, for the first reader
// to attach. In queue mode `seat` is ignored, and it counts the frames that wait for any reader.
int Backlog(const Ring& ring, int seat = -1);
// How many of the ring's slots the reader in `seat` is using.
int SlotsInUse(const Ring& ring, int seat);

// The daemon's record of which seats are taken. It copies that to the ChannelPage for the
// endpoints, and never reads the copy back. `rings` is always all of the channel's rings. Not
// thread-safe.
class Seating {
 public:
  explicit Seating(ChannelPage& page) : page_(page) {}

  Seats attached() const { return attached_; }
  Seats seated() const { return seated_; }

  // Initializes a new ring. If no reader is attached, its frames will wait for the first.
  void Prepare(const Ring& ring) const;

  // Seats a new reader, and returns its seat. The caller must have checked that one is free.
  int Attach(std::span<const Ring> rings, int pid);
  // Stops the reader from taking frames; it keeps its seat and the frames that it has. If it was
  // the last attached reader, the frames that it has not taken are discarded, unless `keep_frames`.
  void Detach(std::span<const Ring> rings, int seat, bool keep_frames);
  // Takes back the slots that a detached reader is using, as if it had died: marks them tainted,
  // opens their `reading` gates, and in queue mode returns their frames to the queue.
  static void Repair(std::span<const Ring> rings, int seat);
  // Frees the seat of a reader that has been repaired, and will never touch the pages again.
  void Vacate(int seat);

  // For a ring whose writer has ended: whether a reader may yet take a frame from slot `index`;
  // and whether none can from any slot.
  bool IsNeeded(const Ring& ring, int index) const;
  bool IsConsumed(const Ring& ring) const;

 private:
  ChannelPage& page_;
  Seats attached_ = 0;
  Seats seated_ = 0;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_UPKEEP_H_
