#include "client/cpp/channel/lease.h"

#include <atomic>

#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/channel/own_board.h"
#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {
namespace {

// Counts the gates and acknowledgements that wait for this process's GPU work, which its exit does
// too.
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
  void NotePending() {
    is_pending_ = true;
    ++pending_gates_.count;
  }

  // For a CUDA context that has failed.
  static void LoseEndpoints(Attachment& attachment, const absl::Status& work) {
    attachment.Detach(EndReason::kLost);  // even if it has been closed
    OpenEndpoints::Get().Fail(work);
  }

 private:
  PendingGates& pending_gates_ = PendingGates::Get();
  bool is_pending_ = false;
};

// For a queue's frame whose views outlive its close, so that its gate cannot tell of the work.
class Acknowledgement final : public SlotCompletion {
 public:
  explicit Acknowledgement(std::shared_ptr<Delivery> delivery) : delivery_(std::move(delivery)) {}

 private:
  bool OnPending(const Fence& /*fence*/, Stream /*stream*/) override {
    NotePending();
    return false;
  }

  void Finish(const absl::Status& work) override {
    using Outcome = Ledger::Outcome;
    delivery_->ledger->Settle(*delivery_,
                              work.ok() ? Outcome::kDoneWithViews : Outcome::kUnfinished);
    if (!work.ok()) LoseEndpoints(*delivery_->attachment, work);
  }

  const std::shared_ptr<Delivery> delivery_;
};

class GateOpening final : public SlotCompletion {
 public:
  explicit GateOpening(Lease lease) : lease_(std::move(lease)) {}

 private:
  uint64_t token() const { return ring::MakeToken(lease_.attachment->board(), mark_); }

  bool OnPending(const Fence& fence, Stream stream) override {
    NotePending();
    mark_ = OwnBoard::Get().NewMark();
    const bool gpu_signals =
        fence.failure().ok() && OwnBoard::Get().WriteAfter(fence, stream, mark_).ok();
    lease_.IfStillOurs([&] { lease_.gate().Store(token()); });
    // A GPU's store wakes nobody, so a writer that sleeps must start to poll.
    lease_.ring->ring().header().room.Ring();
    return gpu_signals;
  }

  bool IsSignalled() const override { return mark_ != 0 && OwnBoard::Get().Shows(mark_); }

  void Finish(const absl::Status& work) override {
    if (!work.ok()) {
      // So that an acknowledgement which follows does not count.
      if (const auto& delivery = lease_.delivery) {
        delivery->ledger->Settle(*delivery, Ledger::Outcome::kUnfinished);
      }
      return LoseEndpoints(*lease_.attachment, work);
    }
    if (mark_ == 0) return lease_.Open();
    // If this fails, a peer has read the board and the slot has moved on.
    lease_.gate().Replace(token(), ring::kOpen);
    lease_.Announce();
    if (lease_.kind == Lease::kWritten) lease_.attachment->page()->frames.Ring();
  }

  Lease lease_;
  uint32_t mark_ = 0;  // what the GPU writes on the board; 0 if the gate has no token
};

struct FrameOwner final : Owner {
  explicit FrameOwner(Lease lease) : lease(std::move(lease)) { ++this->lease.hold->slot_uses; }
  ~FrameOwner() override {
    if (birth.is_inherited()) {
      Abandon(std::move(lease));
      return;
    }
    if (birth.has_forked_since() && !lease.hold->device.is_gpu()) LeaveToChild();
    --lease.hold->slot_uses;
    const std::shared_ptr<Delivery> delivery = lease.delivery;
    if (exposed) {
      const Device device = lease.attachment->device();
      CompletionQueue::Get().deferred().SubmitOrDefer(
          std::make_shared<GateOpening>(std::move(lease)), device, stream());
    } else {
      lease.Open();
    }
    if (delivery == nullptr) return;
    delivery->ledger->NoteDropped(*delivery,
                                  delivery->exceptions.IsUnwinding() || hooks().unwinding());
  }

  // The thread that drops a frame need not be the one whose own stream was named.
  Stream stream() const {
    return release_stream != reinterpret_cast<uintptr_t>(cudaStreamPerThread) ? release_stream
                                                                              : Stream();
  }

  // Has the slot get new memory. The daemon keeps the old for the child.
  void LeaveToChild() const {
    lease.IfStillOurs([this] { lease.ring->ring().slot(lease.slot).tainted.Store(1); });
  }

  absl::Status CheckUsable() const override { return lease.hold->CheckUsable(); }
  const Hold* hold() const override { return lease.hold.get(); }
  bool is_frame() const override { return true; }

  Lease lease;
};

}  // namespace

ring::Word& Lease::gate() const {
  if (kind == kHold) return ring->ring().hold(seat, slot);
  return kind == kLent ? ring->ring().slot(slot).lent : ring->ring().slot(slot).written;
}

void Lease::IfStillOurs(absl::FunctionRef<void()> change) const {
  delivery != nullptr ? delivery->ledger->UnlessReturned(*delivery, change) : change();
}

void Lease::Open() const {
  IfStillOurs([this] { gate().Store(ring::kOpen); });
  Announce();
}

void Lease::Announce() const {
  ring::RingHeader& header = ring->ring().header();
  header.room.Ring();
  // The daemon sets `ended` and then looks at the holds, so one of us sees the other.
  if (kind == kHold && header.ended.Load() != 0) attachment->ReportProgress();
}

absl::Status OpenWrittenAfterWork(const Lease& lent, const std::shared_ptr<DetachGuard>& guard,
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
  Lease written = lent;
  written.kind = Lease::kWritten;
  written.guard = guard;
  CompletionQueue::Get().Submit(std::make_shared<GateOpening>(std::move(written)), std::move(fence),
                                stream);
  return absl::OkStatus();
}

std::shared_ptr<Delivery> DeliveryOf(const Buffer& buffer) {
  const Owner* const owner = OwnerOf(buffer).get();
  if (owner == nullptr || !owner->is_frame() || owner->birth.is_inherited()) return nullptr;
  return LeaseOf(buffer).delivery;
}

void CloseFrame(Buffer& frame, Stream stream, Ledger::Outcome outcome) {
  const std::shared_ptr<Delivery> delivery = DeliveryOf(frame);
  if (delivery == nullptr || !delivery->ledger->BeginClosing(*delivery)) return frame.Close(stream);
  if (outcome != Ledger::Outcome::kUnseen) delivery->ledger->NoteExplicitClosing();
  const std::weak_ptr<Owner> views = OwnerOf(frame);
  // First, since the gate then tells whether the memory is in use, and by what work.
  frame.Close(stream);
  const auto owner = std::static_pointer_cast<FrameOwner>(views.lock());
  if (outcome != Ledger::Outcome::kDone || owner == nullptr || !owner->exposed) {
    return delivery->ledger->Settle(*delivery, outcome);
  }
  CompletionQueue::Get().deferred().SubmitOrDefer(std::make_shared<Acknowledgement>(delivery),
                                                  delivery->attachment->device(),
                                                  stream ? stream : owner->stream());
}

absl::StatusOr<Buffer> MakeFrameBuffer(Lease lease, const absl::StatusOr<ring::Description>& frame,
                                       Stream stream, bool readonly) {
  auto owner = std::make_shared<FrameOwner>(std::move(lease));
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

const Lease& LeaseOf(const Buffer& buffer) {
  return static_cast<const FrameOwner&>(*OwnerOf(buffer)).lease;
}

}  // namespace bufsrv::internal
