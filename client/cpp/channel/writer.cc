#include "client/cpp/channel/writer.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "client/cpp/channel/lease.h"
#include "client/cpp/channel/open_endpoints.h"
#include "common/ring/upkeep.h"

namespace bufsrv::internal {

using ring::Outlook;

absl::StatusOr<Writer> Sender::Open(std::shared_ptr<Session> session, const std::string& name,
                                    int64_t slot_bytes, const WriterOptions& options,
                                    const Interruption& interruption) {
  RETURN_IF_ERROR(CheckName(name));
  v1::OpenWriterRequest request;
  ASSIGN_OR_RETURN(*request.mutable_device(), DeviceToWire(options.device));
  ASSIGN_OR_RETURN(const auto presence, Presence::Prepare(std::move(session)));
  *request.mutable_holder() = presence->holder();
  request.set_format(ring::kFormat);
  request.set_name(name);
  request.set_slot_bytes(slot_bytes);
  request.set_slots(options.slots);
  request.set_mode(ToWire(options.mode));
  request.set_reset(options.reset);
  ASSIGN_OR_RETURN(const v1::Endpoint endpoint,
                   presence->session().Ask(&Stub::AsyncOpenWriter, request, interruption));
  RETURN_IF_ERROR(presence->Attach(endpoint, interruption));
  ASSIGN_OR_RETURN(auto ring, MappedRing::Open(*presence, endpoint.ring(), interruption));
  if (ring == nullptr) return presence->page()->deleted.Load() != 0 ? Deleted() : NoDescriptor();
  RETURN_IF_ERROR(ring->HoldSlots(presence->session(), interruption));
  auto sender = std::make_shared<Sender>(name, presence, std::move(ring), slot_bytes);
  RETURN_IF_ERROR(Warden::Get().Watch(sender));
  sender->Begin();
  return Writer(std::move(sender));
}

Sender::Sender(std::string name, const std::shared_ptr<Presence>& presence,
               std::shared_ptr<MappedRing> ring, int64_t slot_bytes)
    : Endpoint("writer", std::move(name), presence),
      ring_(std::move(ring)),
      slot_bytes_(slot_bytes),
      producer_(ring_->ring()) {}

void Sender::LetGo() {
  ring_->Prune(/*all=*/true);
  ring_->ring().header().room.Ring();
}

absl::Status Sender::WaitReaders(int count, absl::Duration timeout) {
  if (count < 0 || count > ring::kSeats) {
    return Invalid("the count is ", count, "; a channel has 0 to ", ring::kSeats, " readers");
  }
  ASSIGN_OR_RETURN(const auto presence, Enter());
  int attached = 0;
  const auto look = [&]() -> absl::StatusOr<Outlook> {
    LightLock lock(&mutex_);
    RETURN_IF_ERROR(CheckOpen());
    attached = std::popcount(page().attached.Load());
    return attached >= count ? Outlook::kReady : Outlook::kNothing;
  };
  ASSIGN_OR_RETURN(const bool came, Await(*presence, ring_->ring().header().room, timeout, look));
  if (came) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat(attached, " of ", count, " readers came within ",
                                                  absl::FormatDuration(timeout)));
}

absl::StatusOr<int> Sender::AwaitSlot(const Presence& presence, absl::Duration timeout) {
  int slot = -1;
  const auto look = [&]() -> absl::StatusOr<Outlook> {
    for (;;) {
      uint32_t missing = 0;
      {
        LightLock lock(&mutex_);
        RETURN_IF_ERROR(CheckOpen());
        const ring::Producer::Vacancy vacancy = producer_.Acquire();
        slot = vacancy.slot;
        missing = producer_.boards().TakeMissing();
        if (vacancy.outlook != Outlook::kPending || missing == 0) return vacancy.outlook;
      }
      ASSIGN_OR_RETURN(auto board, presence.MapBoard(missing, interruption()));
      LightLock lock(&mutex_);
      if (!producer_.boards().Add(missing, std::move(board))) return Outlook::kPending;
    }
  };
  ASSIGN_OR_RETURN(const bool found,
                   AwaitUnlessStuck(presence, ring_->ring().header().room, timeout, look,
                                    [this] { return HoldsEverySlot(); }));
  if (found) return slot;
  if (timeout == absl::InfiniteDuration()) {
    return Invalid("this writer's own loans, or views of them, hold all ", ring_->ring().slots(),
                   " slots; drop them, or give the writer more slots");
  }
  return absl::DeadlineExceededError(
      absl::StrCat("none of the ", ring_->ring().slots(), " slots came free within ",
                   absl::FormatDuration(timeout), ": ", DescribeHolders()));
}

bool Sender::HoldsEverySlot() const {
  const ring::Ring& ring = ring_->ring();
  for (int index = 0; index < ring.slots(); ++index) {
    if (ring.slot(index).lent.Load() != ring::kHeld) return false;
  }
  return true;
}

std::string Sender::DescribeHolders() const {
  const ring::Ring& ring = ring_->ring();
  const ring::Seats attached = page().attached.Load();
  std::vector<std::string> parts;
  ring::ForEachSeat(page().seated.Load(), [&](int seat) {
    const int held = ring::Held(ring, seat);
    const bool is_owed = (attached & ring::Only(seat)) != 0 && ring.mode() != Mode::kLatest;
    const int unread = is_owed ? ring::Backlog(ring, seat) : 0;
    if (held + unread == 0) return;
    parts.push_back(absl::StrCat("pid ", page().pids[seat].Load(), " holds ", held,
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

absl::StatusOr<std::shared_ptr<const Hold>> Sender::HoldUntainted(const Presence& presence,
                                                                  int slot) {
  if (ring_->ring().slot(slot).tainted.Load() != 0) {
    ring_->Forget(slot);
    v1::ReplaceSlotRequest request;
    *request.mutable_holder() = presence.holder();
    request.set_slot(slot);
    const auto replaced = presence.session().Ask(&Stub::AsyncReplaceSlot, request, interruption());
    RETURN_IF_ERROR(Annotate("replacing a dead reader's slot", replaced.status()));
  }
  if (std::shared_ptr<const Hold> hold = ring_->HoldOf(slot)) return hold;
  RETURN_IF_ERROR(ring_->HoldSlots(presence.session(), interruption()));
  if (std::shared_ptr<const Hold> hold = ring_->HoldOf(slot)) return hold;
  RETURN_IF_ERROR(Enter().status());
  return Unavailable("the channel's shared page is damaged; open a new writer");
}

absl::StatusOr<Loan> Sender::Lend(const absl::StatusOr<ring::Description>& frame,
                                  const SendOptions& options) {
  ASSIGN_OR_RETURN(const auto presence, Enter());
  RETURN_IF_ERROR(frame.status());
  if (frame->payload() > slot_bytes_) {
    return Invalid("the frame has ", frame->payload(), " bytes and a slot has ", slot_bytes_,
                   "; open a writer with a larger slot_bytes");
  }
  ASSIGN_OR_RETURN(const int slot, AwaitSlot(*presence, options.timeout));
  Lease lease = {presence, ring_, nullptr, slot, Lease::kLent};
  auto hold = HoldUntainted(*presence, slot);
  if (!hold.ok()) return lease.Open(), std::move(hold).status();
  lease.hold = *std::move(hold);
  frame->Write(ring_->ring().description(slot));
  ASSIGN_OR_RETURN(Buffer buffer, MakeFrameBuffer(std::move(lease), frame, options.stream));
  return Loan(shared_from_this(), Frame(std::move(buffer), frame->contents));
}

absl::Status Sender::Publish(Loan loan) {
  std::shared_ptr<void> farewell;
  RETURN_IF_ERROR(Enter(&farewell).status());
  const std::shared_ptr<Keeper>& keeper = Access::KeeperOf(loan.frame_);
  Lease written = LeaseOf(loan.frame_);
  written.kind = Lease::kWritten;
  written.farewell = std::move(farewell);
  if (keeper->exposed) {
    RETURN_IF_ERROR(Warden::Get().OpenAfterWork(written, keeper->release_stream));
    // With no view left, that gate covers all the work that there can be.
    if (keeper.use_count() == 1) keeper->exposed = false;
  } else {
    written.gate().Store(ring::kOpen);
  }
  {
    LightLock lock(&mutex_);
    producer_.Publish(written.slot);
  }
  page().frames.Ring();
  return absl::OkStatus();
}

absl::Status Sender::Send(absl::Span<const Array* const> arrays,
                          const absl::StatusOr<ring::Description>& frame,
                          const SendOptions& options) {
  for (const Array* array : arrays) RETURN_IF_ERROR(array->CheckUsable());
  ASSIGN_OR_RETURN(Loan loan, Lend(frame, options));
  for (size_t index = 0; index < arrays.size(); ++index) {
    const Layout& layout =
        frame->contents != nullptr ? frame->contents->entries()[index].layout : frame->layout;
    ASSIGN_OR_RETURN(const Buffer target, Access::WithLayout(loan.buffer(), layout));
    RETURN_IF_ERROR(Copy(*arrays[index], target, {}, options.stream));
  }
  return Publish(std::move(loan));
}

}  // namespace bufsrv::internal
