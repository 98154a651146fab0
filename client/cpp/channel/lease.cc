#include "client/cpp/channel/lease.h"

#include <exception>

#include "client/cpp/channel/ending.h"
#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/channel/own_board.h"
#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {
namespace {

// For a queue's frame that has neither a view nor GPU work left.
void OpenOrGiveBackByVerdict(const Lease& lease) {
  AwaitVerdict(Dropped::kFrame, [lease](bool failed) {
    failed ? lease.ring->GiveBack(lease.seat, lease.slot, {.seen = true, .in_use = false})
           : lease.Open();
  });
}

class GateOpening final : public Completion {
 public:
  // With `awaits_verdict`, the gate of a queue's frame also waits to hear whether the program has
  // failed.
  explicit GateOpening(Lease lease, bool awaits_verdict = false)
      : lease_(std::move(lease)), awaits_verdict_(awaits_verdict) {}
  ~GateOpening() override {
    if (!is_pending_) return;
    lease_.guard.reset();  // This may detach the writer, which must come before exit() goes on.
    CountPendingGates(-1);
  }

 private:
  uint64_t token() const { return ring::MakeToken(lease_.attachment->board(), mark_); }

  bool OnPending(const Fence& fence, Stream stream) override {
    is_pending_ = true;
    CountPendingGates(1);
    if (awaits_verdict_ || !fence.failure().ok()) return false;
    mark_ = OwnBoard::Get().NewMark();
    const bool gpu_signals = OwnBoard::Get().WriteAfter(fence, stream, mark_).ok();
    lease_.gate().Store(token());
    // A GPU's store wakes nobody, so a writer that sleeps must start to poll.
    lease_.ring->ring().header().room.Ring();
    return gpu_signals;
  }

  bool IsSignalled() const override { return mark_ != 0 && OwnBoard::Get().Shows(mark_); }

  void Finish(const absl::Status& work) override {
    if (!work.ok()) {
      lease_.attachment->Detach(EndReason::kLost);
      return OpenEndpoints::Get().Fail(work);
    }
    if (awaits_verdict_) return OpenOrGiveBackByVerdict(lease_);
    if (mark_ == 0) return lease_.Open();
    // If this fails, a peer has read the board and the slot has moved on.
    lease_.gate().Replace(token(), ring::kOpen);
    lease_.Announce();
    if (lease_.kind == Lease::kWritten) lease_.attachment->page()->frames.Ring();
  }

  Lease lease_;
  const bool awaits_verdict_;
  bool is_pending_ = false;
  uint32_t mark_ = 0;  // what the GPU writes on the board; 0 if the gate has no token
};

struct FrameOwner final : Owner {
  explicit FrameOwner(Lease lease) : lease(std::move(lease)) {}
  ~FrameOwner() override {
    if (birth.is_inherited()) {
      Abandon(std::move(lease));
      return;
    }
    if (IsWithAChild()) LeaveToChild();
    const Outcome outcome = Judge();
    if (outcome == Outcome::kFailed) GiveBack(/*seen=*/true, /*has_views=*/false);
    const bool awaits_verdict = outcome == Outcome::kUnknown;
    if (!exposed) {
      if (!given_back) awaits_verdict ? OpenOrGiveBackByVerdict(lease) : lease.Open();
      return;
    }
    // The thread that drops a frame need not be the one whose own stream was named.
    if (release_stream == reinterpret_cast<uintptr_t>(cudaStreamPerThread)) release_stream = {};
    const Device device = lease.attachment->device();
    DeferredCompletions& deferred = CompletionQueue::Get().deferred();
    if (given_back) {
      deferred.DropAfterWork(std::make_shared<Lease>(std::move(lease)), device, release_stream);
    } else {
      deferred.SubmitOrDefer(std::make_shared<GateOpening>(std::move(lease), awaits_verdict),
                             device, release_stream);
    }
  }

  bool is_from_queue() const {
    return lease.kind == Lease::kHold && lease.attachment->mode() == Mode::kQueue;
  }

  // Whether dropping the frame now acknowledges it, or returns it to its queue.
  Outcome Judge() const {
    if (!is_from_queue() || given_back) return Outcome::kFinished;
    // The daemon returns a lost reader's frames too, but only those still held when it hears.
    if (lease.attachment->is_lost()) return Outcome::kFailed;
    return JudgeDrop(Dropped::kFrame, exceptions);
  }

  // From here on the gate is no longer ours, and the lease only keeps the memory.
  void GiveBack(bool seen, bool has_views) {
    if (given_back.exchange(true)) return;
    const bool in_use = has_views || IsWithAChild() || (exposed && gpu::Active());
    lease.ring->GiveBack(lease.seat, lease.slot, {seen, in_use});
  }

  // Has the slot get new memory, and the old never be reused.
  void LeaveToChild() const {
    lease.hold->Retire();
    // Giving the frame back has seen to the slot, which may have moved on since.
    if (!given_back) lease.ring->ring().slot(lease.slot).tainted.Store(1);
  }

  bool IsWithAChild() const override {
    return birth.has_forked_since() && !lease.hold->device.is_gpu();
  }
  absl::Status CheckUsable() const override { return lease.hold->CheckUsable(); }
  const Hold* hold() const override { return lease.hold.get(); }
  bool is_frame() const override { return true; }

  Lease lease;
  const int exceptions = std::uncaught_exceptions();
  std::atomic<bool> given_back = false;
};

}  // namespace

ring::Word& Lease::gate() const {
  if (kind == kHold) return ring->ring().hold(seat, slot);
  return kind == kLent ? ring->ring().slot(slot).lent : ring->ring().slot(slot).written;
}

void Lease::Open() const {
  gate().Store(ring::kOpen);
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

bool IsFromQueue(const Owner& owner) {
  return owner.is_frame() && static_cast<const FrameOwner&>(owner).is_from_queue();
}

void GiveBack(const std::shared_ptr<Owner>& owner, bool seen) {
  if (owner->birth.is_inherited()) return;
  static_cast<FrameOwner&>(*owner).GiveBack(seen, owner.use_count() > 1);
}

absl::StatusOr<Buffer> MakeFrameBuffer(Lease lease, const absl::StatusOr<ring::Description>& frame,
                                       Stream stream) {
  auto owner = std::make_shared<FrameOwner>(std::move(lease));
  NoteStream(stream);
  owner->release_stream = stream;
  const Hold& hold = *owner->hold();
  const Layout* layout = frame.ok() ? &frame->layout : nullptr;
  if (layout == nullptr || layout->nbytes() > hold.nbytes) {
    return Unavailable("a frame's description is damaged, so the frame is skipped: ",
                       frame.ok() ? "it is larger than its slot" : frame.status().message());
  }
  return MakeBuffer(hold.data(), *layout, hold.device, std::move(owner),
                    {.name = "", .version = 0, .metadata = frame->metadata, .durable = false});
}

const Lease& LeaseOf(const Buffer& buffer) {
  return static_cast<const FrameOwner&>(*OwnerOf(buffer)).lease;
}

}  // namespace bufsrv::internal
