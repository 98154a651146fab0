#include "client/cpp/channel/lease.h"

#include "client/cpp/channel/open_endpoints.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {
namespace {

struct FrameOwner final : Owner {
  explicit FrameOwner(Lease lease) : lease(std::move(lease)) {}
  ~FrameOwner() override {
    if (IsForked()) {
      Abandon(std::move(lease));
    } else if (exposed) {
      // The thread that drops a frame need not be the one whose own stream was named.
      if (release_stream == reinterpret_cast<uintptr_t>(cudaStreamPerThread)) release_stream = {};
      Warden::Get().Release(std::move(lease), release_stream);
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

void Lease::Announce() const {
  ring::RingHeader& header = ring->ring().header();
  header.room.Ring();
  // The daemon sets `ended` and then looks at the holds, so one of us sees the other.
  if (kind == kHold && header.ended.Load() != 0) attachment->ReportProgress();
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
  Buffer buffer =
      Access::MakeBuffer(Access::MakeArray(hold.data(), *layout, hold.device, std::move(owner)));
  Access::SetLabel(buffer, "", 0, frame->metadata);
  return buffer;
}

const Lease& LeaseOf(const Buffer& buffer) {
  return static_cast<const FrameOwner&>(*Access::OwnerOf(buffer)).lease;
}

}  // namespace bufsrv::internal
