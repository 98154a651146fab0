// Decides what becomes of each frame that a reader has taken from a queue: it is acknowledged, or
// it returns. docs/channels.md has the rules, under "Endings".
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_UNACKED_FRAMES_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_UNACKED_FRAMES_H_

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/channel/mapped_ring.h"
#include "client/cpp/runtime/process.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

class UnackedFrames;

// One delivery of a queue's frame to this reader. A frame that returns and comes again has another.
struct Delivery {
  enum State : uint8_t {
    kInUse,
    kDropped,  // The program has no view left, and has not closed it.
    kClosing,  // The program has closed it, and Settle() will follow.
    kAcknowledged,
    kReturned,
  };

  const std::shared_ptr<UnackedFrames> unacked;
  const std::shared_ptr<Attachment> attachment;
  const std::shared_ptr<MappedRing> ring;
  const int seat;
  const int slot;
  const uint64_t sequence;
  const int writer_pid;
  const std::thread::id receiver = std::this_thread::get_id();
  const ExceptionMark exceptions = {};
  std::atomic<uint64_t> loop = 0;  // the id of the loop that gave it, if any

  // The lock of `unacked` guards these.
  State state = kInUse;
  bool is_past_end = false;  // The reader has since had the end of the stream, or has closed well.
  bool is_one_of_several = false;  // The reader had other unsettled frames at that moment.
};

// One reader's deliveries that are neither acknowledged nor returned. It outlives the reader while
// the program has one. No method blocks. Thread-safe.
class UnackedFrames : public std::enable_shared_from_this<UnackedFrames> {
 public:
  enum class ReaderState : uint8_t { kOpen, kClosed, kDropped, kLost };

  // `on_drop` is called, with no lock held, when a frame begins to wait for the reader's next
  // request.
  explicit UnackedFrames(std::function<void()> on_drop);
  ~UnackedFrames();

  // Records a frame that the reader has just taken.
  void Add(const std::shared_ptr<Delivery>& delivery);
  // The program closes this reader's frames itself: it has closed one, or is about to.
  void NoteExplicitClosing() { closes_explicitly_.store(true, std::memory_order_relaxed); }
  bool HasReturned(const Delivery& delivery);
  // Reserves a delivery for Settle(). False if it has been closed or settled before.
  bool BeginClosing(Delivery& delivery);
  void Settle(const Delivery& delivery, FrameOutcome outcome);
  // The frame's last view has gone. `unwinding` is whether an exception has destroyed it.
  void NoteDropped(Delivery& delivery, bool unwinding);
  // Runs `change`, which writes the slot's words, unless the frame has returned. After that the
  // reader may have taken it again.
  void UnlessReturned(const Delivery& delivery, absl::FunctionRef<void()> change);

  // Acknowledges the frames that the program has dropped. Call it when the reader asks for another.
  void AcknowledgeDropped();
  bool has_dropped() const { return has_dropped_; }
  // FailedPrecondition, once, for a frame on which the reader has failed too often.
  absl::Status TakeError();
  bool has_error() const { return has_error_; }
  // Both settle the frames that the event decides. Only the first end of a reader counts.
  void NoteEndOfStream();
  void NoteReaderEnded(ReaderState how);
  // The newest delivery that the loop has given, or null.
  std::shared_ptr<Delivery> NewestOf(uint64_t loop);
  // An exception has ended the loop, so the frames that it gave return. Only the newest counts as a
  // failure.
  void FailLoop(uint64_t loop);
  // Makes the frames that the loop has given count as given by no loop.
  void ForgetLoop(uint64_t loop);

  // The seats of the readers that keep a slot of `ring` for a frame which this thread has received
  // and dropped. Such a slot comes free only when the program asks that reader for another frame.
  static ring::Seats SeatsWithFramesDroppedHere(const MappedRing& ring);
  // For the end of the program: settles every frame of the process that is past its reader's end.
  // With `all`, the others return.
  static void SettleAtExit(bool failed, bool all);

 private:
  // Settles each delivery for which `judge` gives an outcome. It runs under the lock.
  void SettleEach(absl::FunctionRef<std::optional<FrameOutcome>(Delivery&)> judge);
  void Apply(Delivery& delivery, FrameOutcome outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sets `is_past_end` and `is_one_of_several` in each unsettled delivery.
  void MarkEnd() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What becomes of a delivery past the end that the program has dropped, or has at a good exit.
  FrameOutcome OutcomePastEnd(const Delivery& delivery) const;
  // The outcome that the reader's state gives a delivery which the program has not closed, if any.
  std::optional<FrameOutcome> OutcomeByReader(Delivery& delivery)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::function<void()> on_drop_;
  std::atomic<bool> has_dropped_ = false;
  std::atomic<bool> closes_explicitly_ = false;
  std::atomic<bool> has_error_ = false;
  Mutex mutex_;
  std::vector<std::shared_ptr<Delivery>> unsettled_ ABSL_GUARDED_BY(mutex_);  // the oldest first
  ReaderState reader_ ABSL_GUARDED_BY(mutex_) = ReaderState::kOpen;
  std::vector<absl::Status> errors_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_UNACKED_FRAMES_H_
