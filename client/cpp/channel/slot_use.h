// A process's use of one slot, and the Buffer that stands for it.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_SLOT_USE_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_SLOT_USE_H_

#include <memory>

#include "client/cpp/channel/mapped_ring.h"
#include "client/cpp/channel/unacked_frames.h"

namespace bufsrv::internal {

// One gate of a slot that this process has closed and must open. It keeps alive everything that is
// needed until then.
struct SlotUse {
  // Which of the slot's gates: see Slot and Ring::reading() in common/ring/pages.h.
  enum Gate : uint8_t { kWritten, kLent, kReading };

  ring::Word& gate() const;
  // Runs `change`, which writes the slot's words, unless the frame has returned to its queue.
  void IfStillOurs(absl::FunctionRef<void()> change) const;
  // Opens the gate now, and calls Announce().
  void Open() const;
  // Tells the writer, and if need be the daemon, that the gate is open.
  void Announce() const;

  std::shared_ptr<Attachment> attachment;
  std::shared_ptr<MappedRing> ring;
  std::shared_ptr<const Hold> hold;
  int slot;
  Gate kind;
  int seat = 0;                             // for kReading
  std::shared_ptr<DetachGuard> guard = {};  // for kWritten: keeps the writer from ending meanwhile
  std::shared_ptr<Delivery> delivery = {};  // for kReading in a queue
};

// Opens the `written` gate of a lent slot once the work that `stream` names has ended. Meanwhile
// the gate is pending, and `guard` is kept. Never waits for the GPU. After a failure the gate is as
// it was; and if a CUDA context has failed, every endpoint of the process is lost.
absl::Status OpenWrittenAfterWork(const SlotUse& lent, const std::shared_ptr<DetachGuard>& guard,
                                  Stream stream);

// Makes a Buffer of the slot's memory, whose last view opens the gate after the work on `stream`. A
// failure opens it too. `readonly` needs a slot that is mapped both ways.
absl::StatusOr<Buffer> MakeFrameBuffer(SlotUse use, const absl::StatusOr<ring::Description>& frame,
                                       Stream stream, bool readonly = false);

// Null unless it is an open view of a frame that a reader of this process has taken from a queue.
std::shared_ptr<Delivery> DeliveryOf(const Buffer& buffer);
// Fails if closing the frame could not acknowledge it: if it is a parent process's, or is from a
// queue and has returned or lost its daemon.
absl::Status CheckCanAcknowledge(const Buffer& frame);
// Closes the view as Buffer::Close() does, and settles a queue's frame unless that has been done.
// An acknowledgement follows the GPU work that `stream` names.
void CloseFrame(Buffer& frame, Stream stream, FrameOutcome outcome);

// `buffer` must be usable, and have come from MakeFrameBuffer().
const SlotUse& SlotUseOf(const Buffer& buffer);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_SLOT_USE_H_
