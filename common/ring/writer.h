#ifndef BUFSRV_COMMON_RING_WRITER_H_
#define BUFSRV_COMMON_RING_WRITER_H_

#include "common/ring/pages.h"

namespace bufsrv::ring {

// The writer's side of the protocol in its ring: it finds free slots and publishes frames. No
// method waits. Not thread-safe.
class Writer {
 public:
  explicit Writer(Ring ring) : ring_(ring) {}

  Boards& boards() { return boards_; }

  struct Vacancy {
    Readiness readiness;
    int slot;  // if kReady
  };
  // Finds a slot that nobody needs, and sets its `lent` gate to kClosed. If the slot is tainted,
  // the caller must have its memory replaced before writing. The caller opens `lent` when its views
  // of the slot are gone.
  Vacancy Acquire();

  // Publishes the frame in slot `index`, and returns its sequence. The caller must have written the
  // slot's description and set its `written` gate, and must ring ChannelPage::frames afterwards.
  uint64_t Publish(int index);

 private:
  // The first frame that some reader has yet to take.
  uint64_t FirstOwed() const;
  // Whether the gate is open. Sets `saw_pending_` if it is waiting for GPU work.
  bool Passes(const Word& gate);
  bool IsOursToWrite(int index);
  bool HasNoReader(int index);

  // Returns a slot whose frame every reader has finished with, or -1.
  int FindConsumed();
  // In queue mode: makes the slot free if its frame is acknowledged. Returns whether it is free.
  bool TryFree(int index);
  // In latest mode: discards the oldest frame that nobody is using, and returns its slot; or -1.
  int FindOldest();

  const Ring ring_;
  Boards boards_;
  uint64_t head_ = 0;
  int last_ = -1;
  bool saw_pending_ = false;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_WRITER_H_
