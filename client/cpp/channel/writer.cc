#include "client/cpp/channel/writer.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/channel/slot_use.h"
#include "common/ring/upkeep.h"

namespace bufsrv::internal {

using ring::Readiness;

absl::StatusOr<Writer> WriterImpl::Open(std::shared_ptr<Session> session, const std::string& name,
                                        int64_t slot_bytes, const WriterOptions& options,
                                        const Interruption& interruption) {
  RETURN_IF_ERROR(CheckName(name));
  v1::OpenWriterRequest request;
  ASSIGN_OR_RETURN(*request.mutable_device(), DeviceToWire(options.device));
  ASSIGN_OR_RETURN(const auto attachment, Attachment::Prepare(std::move(session)));
  *request.mutable_holder() = attachment->holder();
  request.set_name(name);
  request.set_slot_bytes(slot_bytes);
  request.set_slots(options.slots);
  request.set_mode(ToWire(options.mode));
  if (options.reset) request.set_reset(*options.reset);
  ASSIGN_OR_RETURN(const v1::Endpoint endpoint,
                   attachment->session().Ask<v1::Endpoint>("OpenWriter", request, interruption));
  RETURN_IF_ERROR(attachment->Attach(endpoint, interruption));
  ASSIGN_OR_RETURN(auto ring, MappedRing::Open(*attachment, endpoint.ring(), interruption));
  if (ring == nullptr) return attachment->page()->deleted.Load() != 0 ? Deleted() : NoDescriptor();
  RETURN_IF_ERROR(ring->HoldSlots(attachment->session(), interruption));
  auto writer = std::make_shared<WriterImpl>(name, attachment, std::move(ring), slot_bytes);
  RETURN_IF_ERROR(OpenEndpoints::Get().Add(writer));
  // After the Add(), so that a client which closes meanwhile either finds the writer or fails it.
  RETURN_IF_ERROR(interruption.Check());
  RETURN_IF_ERROR(attachment->Begin(interruption));
  return Writer(std::move(writer));
}

WriterImpl::WriterImpl(std::string name, const std::shared_ptr<Attachment>& attachment,
                       std::shared_ptr<MappedRing> ring, int64_t slot_bytes)
    : Endpoint("writer", std::move(name), attachment, {ring, &ring->ring().header().room}),
      ring_(std::move(ring)),
      slot_bytes_(slot_bytes),
      device_(attachment->device()),
      ring_writer_(ring_->ring()) {}

absl::Status WriterImpl::WaitReaders(int count, absl::Duration timeout) {
  if (count < 0 || count > ring::kSeats) {
    return Invalid("the count is ", count, "; a channel has 0 to ", ring::kSeats, " readers");
  }
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  int attached = 0;
  const auto look = [&]() -> absl::StatusOr<Readiness> {
    MutexLock lock(&mutex_);
    RETURN_IF_ERROR(CheckOpen());
    attached = CountReaders();
    return attached >= count ? Readiness::kReady : Readiness::kNothing;
  };
  ASSIGN_OR_RETURN(const bool came, Await(*attachment, timeout, look));
  if (came) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat(attached, " of ", count, " readers came ", Within(timeout)));
}

absl::StatusOr<Readiness> WriterImpl::LookForSlot(const Attachment& attachment, int& slot) {
  for (;;) {
    uint32_t missing = 0;
    {
      MutexLock lock(&mutex_);
      RETURN_IF_ERROR(CheckOpen());
      const ring::Writer::Vacancy vacancy = ring_writer_.Acquire();
      slot = vacancy.slot;
      missing = ring_writer_.boards().TakeMissing();
      if (vacancy.readiness != Readiness::kPending || missing == 0) return vacancy.readiness;
    }
    // Without the board, a gate opens only a little later. So it is not worth a wait.
    auto board = attachment.MapBoard(missing, interruption().Within({}));
    if (absl::IsDeadlineExceeded(board.status())) return Readiness::kPending;
    RETURN_IF_ERROR(board.status());
    MutexLock lock(&mutex_);
    if (!ring_writer_.boards().Add(missing, *std::move(board))) return Readiness::kPending;
  }
}

absl::StatusOr<Readiness> WriterImpl::Peek() {
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  int slot = -1;
  ASSIGN_OR_RETURN(const Readiness readiness, LookForSlot(*attachment, slot));
  if (readiness == Readiness::kReady) {
    SlotUse{attachment, ring_, nullptr, slot, SlotUse::kLent}.Open();
  }
  return readiness;
}

absl::StatusOr<int> WriterImpl::AwaitSlot(const Attachment& attachment, absl::Duration timeout) {
  int slot = -1;
  const auto look = [&] { return LookForSlot(attachment, slot); };
  absl::Status deadlock;  // set only in a wait with no timeout
  ASSIGN_OR_RETURN(const bool found, AwaitUnlessStuck(attachment, timeout, look, [&] {
                     return !(deadlock = CheckNotStuck()).ok();
                   }));
  if (found) return slot;
  RETURN_IF_ERROR(deadlock);
  const absl::Status hint = CheckNotStuck();
  return absl::DeadlineExceededError(
      absl::StrCat("none of the ", ring_->ring().slots(), " slots came free ", Within(timeout),
                   ": ", DescribeSlotUsers(), hint.ok() ? "" : "; ", hint.message()));
}

absl::Status WriterImpl::CheckNotStuck() const {
  const ring::Ring& ring = ring_->ring();
  const ring::Seats ours = UnackedFrames::SeatsWithFramesDroppedHere(*ring_);
  if (ours != 0 && (page().attached.Load() & ~ours) == 0) {
    return Invalid(
        "this thread is also the queue's only reader, and a frame that it has dropped keeps its "
        "slot until the next recv; acknowledge each frame, by `with frame` or by closing it");
  }
  for (int index = 0; index < ring.slots(); ++index) {
    if (ring.slot(index).lent.Load() != ring::kClosed) return absl::OkStatus();
  }
  return Invalid("this writer's own loans, or views of them, hold all ", ring.slots(),
                 " slots; drop them, or give the writer more slots");
}

std::string WriterImpl::DescribeSlotUsers() const {
  const ring::Ring& ring = ring_->ring();
  const ring::Seats attached = page().attached.Load();
  std::vector<std::string> parts;
  ring::ForEachSeat(page().seated.Load(), [&](int seat) {
    const int in_use = ring::SlotsInUse(ring, seat);
    const bool is_owed = (attached & ring::Only(seat)) != 0 && ring.mode() != Mode::kLatest;
    const int unread = is_owed ? ring::Backlog(ring, seat) : 0;
    if (in_use + unread == 0) return;
    parts.push_back(absl::StrCat("pid ", page().pids[seat].Load(), " holds ", in_use,
                                 unread > 0 ? absl::StrCat(" and has ", unread, " to read") : ""));
  });
  int own = 0;
  for (int index = 0; index < ring.slots(); ++index) {
    const ring::Slot& slot = ring.slot(index);
    own += slot.lent.Load() != ring::kOpen || slot.written.Load() != ring::kOpen ? 1 : 0;
  }
  if (own > 0) {
    parts.push_back(
        absl::StrCat("this writer's views or GPU work (pid ", getpid(), ") hold ", own));
  }
  if (attached == 0) parts.emplace_back("no reader is attached");
  return absl::StrJoin(parts, "; ");
}

absl::StatusOr<std::shared_ptr<const Hold>> WriterImpl::HoldUntainted(
    const Attachment& attachment, int slot, const Interruption& interruption) {
  // An abandoned request may still be replacing the memory, and then this request has no effect.
  const ring::Slot& words = ring_->ring().slot(slot);
  for (int tries = 0; tries < 3 && words.tainted.Load() != 0; ++tries) {
    ring_->Forget(slot);
    v1::ReplaceSlotRequest request;
    *request.mutable_holder() = attachment.holder();
    request.set_slot(slot);
    request.set_old_buffer_id(words.buffer.Load());
    if (words.tainted.Load() == 0) break;
    const auto replaced = attachment.session().Call("ReplaceSlot", request, interruption);
    RETURN_IF_ERROR(Annotate("replacing a failed reader's slot", replaced.status()));
  }
  if (std::shared_ptr<const Hold> hold = ring_->HoldOf(slot)) return hold;
  RETURN_IF_ERROR(ring_->HoldSlots(attachment.session(), interruption));
  if (std::shared_ptr<const Hold> hold = ring_->HoldOf(slot)) return hold;
  RETURN_IF_ERROR(Enter().status());
  return Unavailable("the channel's shared page is damaged; open a new writer");
}

absl::Status WriterImpl::CheckSize(const absl::StatusOr<ring::Description>& frame) const {
  RETURN_IF_ERROR(frame.status());
  if (frame->payload() <= slot_bytes_) return absl::OkStatus();
  return Invalid("the frame has ", frame->payload(), " bytes and a slot has ", slot_bytes_,
                 "; open a writer with a larger slot_bytes");
}

absl::Status WriterImpl::CheckFits(const absl::StatusOr<ring::Description>& frame) {
  RETURN_IF_ERROR(Enter().status());
  return CheckSize(frame);
}

absl::StatusOr<Loan> WriterImpl::Lend(const absl::StatusOr<ring::Description>& frame,
                                      const SendOptions& options) {
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  RETURN_IF_ERROR(CheckSize(frame));
  const Interruption in_time = interruption().Within(options.timeout);
  ASSIGN_OR_RETURN(const int slot, AwaitSlot(*attachment, options.timeout));
  SlotUse use = {attachment, ring_, nullptr, slot, SlotUse::kLent};
  auto hold = HoldUntainted(*attachment, slot, in_time);
  if (!hold.ok()) {
    use.Open();
    return std::move(hold).status();
  }
  use.hold = *std::move(hold);
  frame->Write(ring_->ring().description(slot));
  ASSIGN_OR_RETURN(Buffer buffer, MakeFrameBuffer(std::move(use), frame, options.stream));
  return Loan(std::static_pointer_cast<WriterImpl>(shared_from_this()),
              Frame(std::move(buffer), frame->table));
}

absl::Status WriterImpl::Publish(Loan loan) {
  std::shared_ptr<DetachGuard> guard;
  RETURN_IF_ERROR(Enter(&guard).status());
  const std::shared_ptr<Owner>& owner = OwnerOf(loan.frame_);
  const SlotUse& lent = SlotUseOf(loan.frame_);
  if (owner->daemon_writes > 0) {
    return Invalid("the daemon has yet to finish a copy into the loan, so the frame is discarded");
  }
  if (owner->exposed) {
    RETURN_IF_ERROR(OpenWrittenAfterWork(lent, guard, owner->release_stream));
    // With no other view, the program can queue no more work on the slot. The `written` gate
    // follows what it has queued, so the `lent` gate needs no fence of its own.
    if (owner.use_count() == 1) owner->exposed = false;
  } else {
    ring_->ring().slot(lent.slot).written.Store(ring::kOpen);
  }
  {
    MutexLock lock(&mutex_);
    ring_writer_.Publish(lent.slot);
  }
  page().frames.Ring();
  return absl::OkStatus();
}

absl::StatusOr<ring::Description> DescribeArray(absl::Span<const int64_t> shape, DType dtype,
                                                const SendOptions& options) {
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, shape));
  return ring::Description::Of(std::move(layout), options.metadata);
}

}  // namespace bufsrv::internal
