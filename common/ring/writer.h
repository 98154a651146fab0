#ifndef BUFSRV_COMMON_RING_WRITER_H_
#define BUFSRV_COMMON_RING_WRITER_H_

#include "common/ring/pages.h"

namespace bufsrv::ring {

// The writer's steps in its ring. Not thread-safe.
class Writer {
 public:
  explicit Writer(Ring ring) : ring_(ring) {}

  Boards& boards() { return boards_; }

  struct Vacancy {
    Outlook outlook;
    int slot;  // if kReady
  };
  // Finds a slot that nobody needs, and sets its `lent` gate to kHeld. The caller opens that gate,
  // and has the slot's memory replaced first if it is tainted.
  Vacancy Acquire();

  // The caller has written the slot's description, and has set its `written` gate. Returns the
  // frame's sequence. The caller then rings for the readers.
  uint64_t Publish(int index);

 private:
  // The first frame that some reader has yet to take.
  uint64_t FirstOwed() const;
  // Whether the gate is open. If a GPU has yet to open it, notes that.
  bool Passes(const Word& gate);
  bool IsOursToWrite(int index);
  bool IsUnheld(int index);

  int FindConsumed();
  bool Reclaim(int index);
  int FindOldest();

  const Ring ring_;
  Boards boards_;
  uint64_t head_ = 0;
  int last_ = -1;
  bool saw_pending_ = false;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_WRITER_H_
