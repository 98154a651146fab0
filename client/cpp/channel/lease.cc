#include "client/cpp/channel/lease.h"

#include <cstdlib>

#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/channel/own_board.h"
#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {
namespace {

// How many gates have a token of this process's.
std::atomic<int64_t> pending_gates = 0;

// Lets a normal exit finish its frames, unless a kernel seems never to end.
void OpenGatesAtExit() {
  if (IsForked()) return;
  const auto all_open = [] {
    CompletionQueue::Get().PollAll();
    return pending_gates == 0;
  };
  WaitUntil(all_open, kGpuBackoff, Interruption(), absl::Seconds(60)).IgnoreError();
}

class GateOpening final : public Completion {
 public:
  explicit GateOpening(Lease lease) : lease_(std::move(lease)) {}
  ~GateOpening() override {
    if (mark_ == 0) return;
    lease_.guard.reset();  // This may detach the writer, which must come before exit() goes on.
    --pending_gates;
  }

 private:
  uint64_t token() const { return ring::MakeToken(lease_.attachment->board(), mark_); }

  bool OnPending(const Fence& fence, Stream stream) override {
    // Exit handlers run newest first, so this one runs while CUDA is still there.
    [[maybe_unused]] static const int registered = std::atexit(OpenGatesAtExit);
    ++pending_gates;
    mark_ = OwnBoard::Get().NewMark();
    const bool gpu_signals = OwnBoard::Get().WriteAfter(fence, stream, mark_).ok();
    lease_.gate().Store(token());
    // A GPU's store wakes nobody, so a writer that sleeps must start to poll.
    lease_.ring->ring().header().room.Ring();
    return gpu_signals;
  }

  bool IsSignalled() const override { return OwnBoard::Get().Shows(mark_); }

  void Finish(const absl::Status& work) override {
    if (!work.ok()) {
      lease_.attachment->Detach(EndReason::kLost);
      return OpenEndpoints::Get().Fail(work);
    }
    if (mark_ == 0) return lease_.Open();
    // If this fails, a peer has read the board and the slot has moved on.
    lease_.gate().Replace(token(), ring::kOpen);
    lease_.Announce();
    if (lease_.kind == Lease::kWritten) lease_.attachment->page()->frames.Ring();
  }

  Lease lease_;
  uint32_t mark_ = 0;  // what the GPU writes on the board; 0 if no work was pending
};

struct FrameOwner final : Owner {
  explicit FrameOwner(Lease lease) : lease(std::move(lease)) {}
  ~FrameOwner() override {
    if (IsForked()) {
      Abandon(std::move(lease));
    } else if (exposed) {
      // The thread that drops a frame need not be the one whose own stream was named.
      if (release_stream == reinterpret_cast<uintptr_t>(cudaStreamPerThread)) release_stream = {};
      const Device device = lease.attachment->device();
      CompletionQueue::Get().deferred().SubmitOrDefer(
          std::make_shared<GateOpening>(std::move(lease)), device, release_stream);
    } else {
      lease.Open();
    }
  }

  absl::Status CheckUsable() const override { return CheckNotForked(); }
  const Hold* hold() const override { return lease.hold.get(); }
  bool is_frame() const override { return true; }

  Lease lease;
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
  absl::StatusOr<Fence> fence = Fence::Mark(lent.attachment->device(), stream);
  // A reader is waiting, and making a completion would add to its latency.
  if (fence.ok() && !fence->pending()) {
    lent.ring->ring().slot(lent.slot).written.Store(ring::kOpen);
    return absl::OkStatus();
  }
  Lease written = lent;
  written.kind = Lease::kWritten;
  written.guard = guard;
  return CompletionQueue::Get().Submit(std::make_shared<GateOpening>(std::move(written)),
                                       std::move(fence), stream);
}

absl::StatusOr<Buffer> MakeFrameBuffer(Lease lease, const absl::StatusOr<ring::Description>& frame,
                                       Stream stream) {
  auto owner = std::make_shared<FrameOwner>(std::move(lease));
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
