#include "client/cpp/channel/slot_use.h"

#include <atomic>

#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/channel/own_board.h"
#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/runtime/exit.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {
namespace {

// Counts the gates and acknowledgements that wait for this process's GPU work. At exit, the process
// waits for the count to reach 0.
struct PendingGates {
  static PendingGates& Get() { return OnePerProcess<PendingGates>(); }

  PendingGates() {
    AddExitTask({[] { Get().Await(); }});
  }

  void Await() const {
    CompletionQueue::Get().deferred().Retry();
    const auto all_open = [this] {
      if (count > 0) CompletionQueue::Get().PollAll();
      return count == 0;
    };
    WaitUntil(all_open, kGpuBackoff, Interruption(), kLongestWorkWait).IgnoreError();
  }

  std::atomic<int64_t> count = 0;
};

// A completion that the process's exit waits for.
class SlotCompletion : public Completion {
 public:
  ~SlotCompletion() override {
    if (is_pending_) --pending_gates_.count;
  }

 protected:
  bool OnPending(const Fence& /*fence*/, Stream /*stream*/) override {
    is_pending_ = true;
    ++pending_gates_.count;
    return false;
  }

  // Reports all of the process's endpoints lost, because a CUDA context has failed.
  static void LoseEndpoints(Attachment& attachment, const absl::Status& work) {
    attachment.Detach(EndReason::kLost);  // even if it has been closed
    OpenEndpoints::Get().Fail(work);
  }

 private:
  PendingGates& pending_gates_ = PendingGates::Get();
  bool is_pending_ = false;
};

// Acknowledges a queue's frame after GPU work. It is for a frame whose views outlive its close: the
// `reading` gate then stays closed, and cannot signal the end of the work.
class Acknowledgement final : public SlotCompletion {
 public:
  explicit Acknowledgement(std::shared_ptr<Delivery> delivery) : delivery_(std::move(delivery)) {}

 private:
  void Finish(const absl::Status& work) override {
    delivery_->unacked->Settle(
        *delivery_, work.ok() ? FrameOutcome::kDoneWithViews : FrameOutcome::kUnfinished);
    if (!work.ok()) LoseEndpoints(*delivery_->attachment, work);
  }

  const std::shared_ptr<Delivery> delivery_;
};

// Opens a gate after GPU work.
class GateOpening final : public SlotCompletion {
 public:
  explicit GateOpening(SlotUse use) : use_(std::move(use)) {}

 private:
  uint64_t pending_value() const { return ring::PendingGate(use_.attachment->board(), serial_); }

  bool OnPending(const Fence& fence, Stream stream) override {
    SlotCompletion::OnPending(fence, stream);
    serial_ = OwnBoard::Get().NewSerial();
    const bool gpu_signals =
        fence.failure().ok() && OwnBoard::Get().WriteAfter(fence, stream, serial_).ok();
    use_.IfStillOurs([&] { use_.gate().Store(pending_value()); });
    // A GPU's store wakes nobody, so a writer that sleeps must start to poll.
    use_.ring->ring().header().room.Ring();
    return gpu_signals;
  }

  bool IsSignalled() const override { return serial_ != 0 && OwnBoard::Get().Shows(serial_); }

  void Finish(const absl::Status& work) override {
    if (!work.ok()) {
      // Return the frame now, so that a later acknowledgement has no effect.
      if (const auto& delivery = use_.delivery) {
        delivery->unacked->Settle(*delivery, FrameOutcome::kUnfinished);
      }
      return LoseEndpoints(*use_.attachment, work);
    }
    if (serial_ == 0) return use_.Open();
    // If this fails, a peer has read the board and the slot has moved on.
    use_.gate().Replace(pending_value(), ring::kOpen);
    use_.Announce();
    if (use_.kind == SlotUse::kWritten) use_.attachment->page()->frames.Ring();
  }

  SlotUse use_;
  uint32_t serial_ = 0;  // what the GPU writes on the board; 0 until the gate is pending
};

struct FrameOwner final : Owner {
  explicit FrameOwner(SlotUse use) : use(std::move(use)) { ++this->use.hold->slot_uses; }
  ~FrameOwner() override {
    if (birth.is_inherited()) {
      Abandon(std::move(use));
      return;
    }
    // A forked child may still use host memory. So the slot gets new memory.
    if (birth.has_forked_since() && !use.hold->device.is_gpu()) {
      use.IfStillOurs([this] { use.ring->ring().slot(use.slot).tainted.Store(1); });
    }
    --use.hold->slot_uses;
    const std::shared_ptr<Delivery> delivery = use.delivery;
    if (exposed) {
      const Device device = use.attachment->device();
      CompletionQueue::Get().deferred().SubmitOrDefer(std::make_shared<GateOpening>(std::move(use)),
                                                      device, stream());
    } else {
      use.Open();
    }
    if (delivery == nullptr) return;
    delivery->unacked->NoteDropped(*delivery,
                                   delivery->exceptions.IsUnwinding() || hooks().unwinding());
  }

  // The stream that the release follows. A per-thread stream counts as none, since another thread
  // may drop the frame.
  Stream stream() const {
    return release_stream != reinterpret_cast<uintptr_t>(cudaStreamPerThread) ? release_stream
                                                                              : Stream();
  }

  absl::Status CheckUsable() const override { return use.hold->CheckUsable(); }
  const Hold* hold() const override { return use.hold.get(); }
  bool is_frame() const override { return true; }

  SlotUse use;
};

}  // namespace

ring::Word& SlotUse::gate() const {
  if (kind == kReading) return ring->ring().reading(seat, slot);
  return kind == kLent ? ring->ring().slot(slot).lent : ring->ring().slot(slot).written;
}

void SlotUse::IfStillOurs(absl::FunctionRef<void()> change) const {
  delivery != nullptr ? delivery->unacked->UnlessReturned(*delivery, change) : change();
}

void SlotUse::Open() const {
  IfStillOurs([this] { gate().Store(ring::kOpen); });
  Announce();
}

void SlotUse::Announce() const {
  ring::RingHeader& header = ring->ring().header();
  header.room.Ring();
  // The daemon sets `ended` and then loads the gates. This does the reverse, so at least one of the
  // two sees the other's store.
  if (kind == kReading && header.ended.Load() != 0) attachment->ReportProgress();
}

absl::Status OpenWrittenAfterWork(const SlotUse& lent, const std::shared_ptr<DetachGuard>& guard,
                                  Stream stream) {
  ASSIGN_OR_RETURN(Fence fence, Fence::Mark(lent.attachment->device(), stream));
  if (!fence.failure().ok()) {
    OpenEndpoints::Get().Fail(fence.failure());
    return fence.failure();
  }
  // A reader is waiting, and making a completion would add to its latency.
  if (!fence.pending()) {
    lent.ring->ring().slot(lent.slot).written.Store(ring::kOpen);
    return absl::OkStatus();
  }
  SlotUse written = lent;
  written.kind = SlotUse::kWritten;
  written.guard = guard;
  CompletionQueue::Get().Submit(std::make_shared<GateOpening>(std::move(written)), std::move(fence),
                                stream);
  return absl::OkStatus();
}

std::shared_ptr<Delivery> DeliveryOf(const Buffer& buffer) {
  const Owner* const owner = OwnerOf(buffer).get();
  if (owner == nullptr || !owner->is_frame() || owner->birth.is_inherited()) return nullptr;
  return SlotUseOf(buffer).delivery;
}

absl::Status CheckCanAcknowledge(const Buffer& frame) {
  const Owner* const owner = OwnerOf(frame).get();
  if (owner == nullptr || !owner->is_frame()) return absl::OkStatus();
  if (owner->birth.is_inherited()) {
    return Unavailable("the frame was received before a fork, and stays the parent's");
  }
  const Delivery* const delivery = SlotUseOf(frame).delivery.get();
  if (delivery == nullptr) return absl::OkStatus();
  if (!delivery->attachment->session().connection().alive()) return DaemonGone();
  if (!delivery->unacked->HasReturned(*delivery)) return absl::OkStatus();
  return Invalid("the frame has returned to its queue, since its reader is lost");
}

void CloseFrame(Buffer& frame, Stream stream, FrameOutcome outcome) {
  const std::shared_ptr<Delivery> delivery = DeliveryOf(frame);
  if (delivery == nullptr || !delivery->unacked->BeginClosing(*delivery)) {
    return frame.Close(stream);
  }
  if (outcome != FrameOutcome::kUnseen) delivery->unacked->NoteExplicitClosing();
  const std::weak_ptr<Owner> views = OwnerOf(frame);
  // Close the view before settling, so that the gate shows whether the memory is still in use.
  frame.Close(stream);
  const auto owner = std::static_pointer_cast<FrameOwner>(views.lock());
  if (outcome != FrameOutcome::kDone || owner == nullptr || !owner->exposed) {
    return delivery->unacked->Settle(*delivery, outcome);
  }
  CompletionQueue::Get().deferred().SubmitOrDefer(std::make_shared<Acknowledgement>(delivery),
                                                  delivery->attachment->device(),
                                                  stream ? stream : owner->stream());
}

absl::StatusOr<Buffer> MakeFrameBuffer(SlotUse use, const absl::StatusOr<ring::Description>& frame,
                                       Stream stream, bool readonly) {
  auto owner = std::make_shared<FrameOwner>(std::move(use));
  NoteStream(stream);
  owner->release_stream = stream;
  if (readonly) owner->is_sealed = true;
  const Hold& hold = *owner->hold();
  const Layout* layout = frame.ok() ? &frame->layout : nullptr;
  if (layout == nullptr || layout->nbytes() > hold.nbytes) {
    return Unavailable("a frame's description is damaged, so the frame is skipped: ",
                       frame.ok() ? "it is larger than its slot" : frame.status().message());
  }
  std::byte* const data = hold.DataFor(*owner);
  return MakeBuffer(data, *layout, hold.device, std::move(owner),
                    {.name = "", .version = 0, .metadata = frame->metadata, .durable = false});
}

const SlotUse& SlotUseOf(const Buffer& buffer) {
  return static_cast<const FrameOwner&>(*OwnerOf(buffer)).use;
}

}  // namespace bufsrv::internal
