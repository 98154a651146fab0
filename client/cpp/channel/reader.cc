#include "client/cpp/channel/reader.h"

#include "absl/cleanup/cleanup.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/channel/open_endpoints.h"

namespace bufsrv::internal {
namespace {

using ring::Readiness;

// Returns nullopt if there is no such channel. With `waits`, it waits for one until the deadline.
absl::StatusOr<std::optional<v1::Endpoint>> AskToAttach(const Attachment& attachment,
                                                        const std::string& name, bool waits,
                                                        const Interruption& interruption) {
  v1::OpenReaderRequest request;
  *request.mutable_holder() = attachment.holder();
  request.set_name(name);
  request.set_wait(waits);
  const auto reply =
      Exchange(attachment.session().shared_connection(), "OpenReader", request, interruption,
               /*may_not_come=*/waits);
  const bool is_absent = absl::IsDeadlineExceeded(reply.status()) && reply.status() != NoAnswer();
  if (is_absent) return std::nullopt;
  ASSIGN_OR_RETURN(v1::Endpoint endpoint, ParseOne<v1::Endpoint>(reply));
  return endpoint;
}

bool IsOpen(const v1::Writer& writer) { return writer.state() == v1::Writer::STATE_OPEN; }
bool IsLost(const v1::Writer& writer) { return writer.state() == v1::Writer::STATE_LOST; }

}  // namespace

absl::StatusOr<Reader> ReaderImpl::Open(std::shared_ptr<Session> session, const std::string& name,
                                        const ReaderOptions& options,
                                        const Interruption& interruption) {
  RETURN_IF_ERROR(CheckName(name));
  RETURN_IF_ERROR(CheckTimeout(options.timeout));
  if (options.writers && *options.writers < 1) {
    return Invalid("writers is ", *options.writers, "; it must be 1 or more");
  }
  ASSIGN_OR_RETURN(const auto attachment, Attachment::Prepare(std::move(session)));
  // First without waiting, so that however short the timeout, a channel that is there is found.
  ASSIGN_OR_RETURN(auto endpoint, AskToAttach(*attachment, name, /*waits=*/false, interruption));
  if (!endpoint && options.timeout > absl::ZeroDuration()) {
    ASSIGN_OR_RETURN(endpoint, AskToAttach(*attachment, name, /*waits=*/true, interruption));
  }
  if (!endpoint) {
    return absl::DeadlineExceededError(absl::StrCat("no channel named ", Quote(name), " came ",
                                                    Within(options.timeout),
                                                    "; wait longer, or check the writer"));
  }
  RETURN_IF_ERROR(attachment->Attach(*endpoint, interruption));
  auto reader = std::make_shared<ReaderImpl>(name, attachment, *endpoint, options);
  if (attachment->mode() == Mode::kQueue) {
    reader->unacked_ = std::make_shared<UnackedFrames>([weak = std::weak_ptr(reader)] {
      if (const std::shared_ptr<ReaderImpl> alive = weak.lock()) alive->OnFrameDropped();
    });
  }
  RETURN_IF_ERROR(reader->Refresh(*attachment, interruption));
  RETURN_IF_ERROR(OpenEndpoints::Get().Add(reader));
  RETURN_IF_ERROR(interruption.Check());  // after the Add(), as in WriterImpl::Open()
  return Reader(std::move(reader));
}

ReaderImpl::ReaderImpl(std::string name, const std::shared_ptr<Attachment>& attachment,
                       const v1::Endpoint& facts, const ReaderOptions& options)
    : Endpoint("reader", std::move(name), attachment,
               {attachment->page(), &attachment->page()->frames}),
      seat_(facts.seat()),
      mode_(attachment->mode()),
      expected_writers_(options.writers.value_or(0)),
      dropped_(facts.missed_frames()),
      // Each earlier stream has had that many writers.
      passed_writers_(expected_writers_ > 0 ? facts.missed_writers() % expected_writers_ : 0) {}

std::vector<std::shared_ptr<MappedRing>> ReaderImpl::Rings() {
  std::vector<std::shared_ptr<MappedRing>> rings;
  MutexLock lock(&mutex_);
  for (const auto& [id, input] : inputs_) {
    if (input.ring != nullptr) rings.push_back(input.ring);
  }
  return rings;
}

void ReaderImpl::Drop() {
  if (unacked_ != nullptr) unacked_->NoteReaderEnded(UnackedFrames::ReaderState::kDropped);
  End(EndReason::kClosed);
}

void ReaderImpl::OnEnd(EndReason reason) {
  if (unacked_ != nullptr) {
    using State = UnackedFrames::ReaderState;
    unacked_->NoteReaderEnded(reason == EndReason::kClosed ? State::kClosed : State::kLost);
  }
  for (const std::shared_ptr<MappedRing>& ring : Rings()) ring->Prune(/*all=*/true);
  MutexLock lock(&mutex_);
  inputs_.clear();
}

void ReaderImpl::Prune() {
  const auto rings = Rings();  // outlive the lock
  for (const std::shared_ptr<MappedRing>& ring : rings) ring->Prune(/*all=*/false);
  MutexLock lock(&mutex_);
  for (auto next = inputs_.begin(); next != inputs_.end();) {
    Input& input = next->second;
    if (input.ring != nullptr && input.ring->ring().header().gone.Load() != 0) {
      input.ring_reader.reset();
      input.ring.reset();
    }
    next = input.passed && input.ring == nullptr ? inputs_.erase(next) : std::next(next);
  }
}

absl::Status ReaderImpl::Refresh(const Attachment& attachment, const Interruption& interruption) {
  const uint64_t version = page().version.Load();
  RETURN_IF_ERROR(FetchWriters(attachment, interruption));
  Prune();
  for (const std::shared_ptr<MappedRing>& ring : Rings()) {
    RETURN_IF_ERROR(ring->HoldSlots(attachment.session(), interruption));
  }
  refreshed_version_ = version;
  return absl::OkStatus();
}

absl::StatusOr<bool> ReaderImpl::TryRefresh(const Attachment& attachment) {
  const absl::Status status = Refresh(attachment, interruption().Within({}));
  if (absl::IsDeadlineExceeded(status)) return false;
  RETURN_IF_ERROR(status);
  return true;
}

absl::Status ReaderImpl::FetchWriters(const Attachment& attachment,
                                      const Interruption& interruption) {
  mutex_.Lock();
  const uint64_t known = newest_writer_;
  mutex_.Unlock();
  v1::SurveyResponse reply;
  std::map<uint64_t, Input> fresh;
  for (bool complete = false; !complete;) {
    ASSIGN_OR_RETURN(reply, attachment.session().Ask<v1::SurveyResponse>(
                                "Survey", attachment.holder(), interruption));
    complete = true;
    for (const v1::Writer& writer : reply.writers()) {
      if (writer.id() <= known) continue;
      Input& input = fresh[writer.id()];
      if (!writer.has_ring() || input.ring != nullptr) continue;
      ASSIGN_OR_RETURN(auto board, attachment.MapBoard(writer.ring().board(), interruption));
      ASSIGN_OR_RETURN(auto ring, MappedRing::Open(attachment, writer.ring(), interruption));
      if (ring == nullptr || board == nullptr) {
        // If the version has changed, the writer may have gone since the reply: ask again.
        if (page().version.Load() == reply.version()) return NoDescriptor();
        complete = false;
        continue;
      }
      input.ring_reader = std::make_unique<ring::Reader>(ring->ring(), seat_, writer.epoch());
      input.ring_reader->boards().Add(writer.ring().board(), std::move(board));
      input.ring = std::move(ring);
    }
  }

  MutexLock lock(&mutex_);
  RETURN_IF_ERROR(CheckOpen());
  // Another thread may have applied a newer reply meanwhile.
  if (reply.version() < fetched_version_) return absl::OkStatus();
  fetched_version_ = reply.version();
  open_epoch_ = reply.epoch();
  // A writer that gave up while it attached leaves no trace.
  std::erase_if(inputs_, [&](const auto& entry) {
    return IsOpen(entry.second.writer) &&
           !std::ranges::binary_search(reply.writers(), entry.first, {}, &v1::Writer::id);
  });
  for (const v1::Writer& writer : reply.writers()) {
    if (writer.id() > newest_writer_) inputs_.insert(fresh.extract(newest_writer_ = writer.id()));
    if (const auto found = inputs_.find(writer.id()); found != inputs_.end()) {
      found->second.writer = writer;
    }
  }
  return absl::OkStatus();
}

ReaderImpl::Next ReaderImpl::FindNext(const Attachment& attachment) {
  Next next;
  Input* exhausted = nullptr;
  uint64_t ended_writers = passed_writers_;
  bool more_to_come = false;
  std::optional<uint64_t> epoch;
  for (auto& [id, input] : inputs_) {
    // A later epoch's frames come after this one's end.
    if (!input.passed && epoch.value_or(input.writer.epoch()) != input.writer.epoch()) break;
    if (!input.passed) epoch = input.writer.epoch();
    input.offer = input.ring_reader ? input.ring_reader->Peek(IsLost(input.writer)) : ring::Offer();
    if (input.offer.readiness == Readiness::kReady) {
      if (next.kind != Next::kFrame ||
          (input.offer.stamp > next.input->offer.stamp) == (mode_ == Mode::kLatest)) {
        next = {Next::kFrame, &input};
      }
    } else if (input.offer.readiness == Readiness::kPending && next.kind == Next::kNothing) {
      next.kind = Next::kPending;
    }
    if (input.passed) continue;
    if (input.offer.readiness != Readiness::kNothing || IsOpen(input.writer)) {
      more_to_come = true;
      continue;
    }
    if (mode_ == Mode::kLatest && input.ring_reader) {
      dropped_ += input.ring_reader->SkipTo(input.writer.sent());
    }
    if (IsLost(input.writer) && !input.loss_reported) return {Next::kLoss, &input};
    exhausted = &input;
    ++ended_writers;
  }
  if (exhausted == nullptr) return next;
  const bool epoch_is_over = exhausted->writer.epoch() != open_epoch_;
  if (more_to_come ||
      !(expected_writers_ > 0 ? ended_writers >= expected_writers_ : epoch_is_over)) {
    PassEndedWriters(attachment, exhausted->writer.epoch());
    return more_to_come || !epoch_is_over ? next : Next{Next::kAgain};
  }
  // A frame that has returned to the queue comes first.
  return next.kind != Next::kNothing ? next : Next{Next::kEnd, exhausted};
}

void ReaderImpl::PassEndedWriters(const Attachment& attachment, uint64_t epoch) {
  for (auto& [id, input] : inputs_) {
    if (input.writer.epoch() > epoch) break;
    if (input.passed || IsOpen(input.writer) || input.offer.readiness != Readiness::kNothing) {
      continue;
    }
    input.passed = true;
    ++passed_writers_;
    attachment.ReportProgress(id);
  }
}

bool ReaderImpl::Take(Input& input) {
  const bool latest = mode_ == Mode::kLatest;
  if (latest) dropped_ += input.ring_reader->SkipTo(input.offer.sequence);
  const bool taken = input.ring->Take(*input.ring_reader, input.offer);
  // The writer may have seen the gate closed, and gone to sleep.
  if (!taken) input.ring->ring().header().room.Ring();
  if (!taken || !latest) return taken;
  for (auto& [id, other] : inputs_) {
    if (&other != &input && other.ring_reader && other.offer.readiness == Readiness::kReady) {
      dropped_ += other.ring_reader->SkipTo(other.offer.sequence + 1);
    }
  }
  return true;
}

absl::StatusOr<Readiness> ReaderImpl::LookAtRings(const std::shared_ptr<Attachment>& attachment,
                                                  Intent intent, std::optional<Taken>* taken,
                                                  bool may_ask) {
  bool is_current = page().version.Load() == refreshed_version_;
  if (!is_current) {
    if (!may_ask) return Readiness::kPending;
    ASSIGN_OR_RETURN(is_current, TryRefresh(*attachment));
  }
  for (int refreshes = 0;;) {
    {
      MutexLock lock(&mutex_);
      RETURN_IF_ERROR(CheckOpen());
      const auto [kind, input] = FindNext(*attachment);
      // A daemon that comes back rings no bell, so a reader that is behind polls.
      if (kind == Next::kNothing && is_current) return Readiness::kNothing;
      if (kind == Next::kNothing || kind == Next::kPending) return Readiness::kPending;
      if (kind == Next::kAgain) continue;
      if (kind == Next::kEnd && mode_ == Mode::kQueue) {
        if (intent == Intent::kPeek && (AtWork() & ring::Only(seat_)) != 0) {
          return Readiness::kReady;
        }
        BecomeIdleLocked();
        const Readiness others = AwaitOthers(input->writer.epoch());
        if (others != Readiness::kReady) return is_current ? others : Readiness::kPending;
      }
      if (intent != Intent::kTake && kind != Next::kFrame) return Readiness::kReady;
      if (kind == Next::kEnd) {
        PassEndedWriters(*attachment, input->writer.epoch());
        passed_writers_ = 0;
        return absl::OutOfRangeError("the stream has ended: its last writer has closed");
      }
      if (kind == Next::kLoss) {
        input->loss_reported = true;
        return absl::AbortedError(
            absl::StrCat("the writer in pid ", input->writer.pid(),
                         " has died, failed or was not closed, and its finished frames have all "
                         "come; recv again to go on"));
      }
      if (std::shared_ptr<const Hold> hold = input->ring->HoldOf(input->offer.slot)) {
        if (intent != Intent::kTake) return Readiness::kReady;
        if (!Take(*input)) continue;
        taken->emplace(SlotUse{attachment, input->ring, std::move(hold), input->offer.slot,
                               SlotUse::kReading, seat_},
                       input->offer, input->writer.pid(),
                       input->ring_reader->IsShared(input->offer));
        return Readiness::kReady;
      }
    }
    // The slot has new memory, which must be mapped. The limit is for a damaged page.
    if (++refreshes > 3 || !is_current || !may_ask) return Readiness::kPending;
    ASSIGN_OR_RETURN(is_current, TryRefresh(*attachment));
  }
}

bool ReaderImpl::UsesEverySlot() {
  bool any = false;
  MutexLock lock(&mutex_);
  for (const auto& [id, input] : inputs_) {
    if (!IsOpen(input.writer) || !input.ring_reader) continue;
    if (!input.ring_reader->UsesEverySlot()) return false;
    any = true;
  }
  return any;
}

std::string ReaderImpl::ExplainMissingEnd() {
  MutexLock lock(&mutex_);
  const auto is_open = [](const auto& each) { return IsOpen(each.second.writer); };
  if (std::ranges::any_of(inputs_, is_open)) return "";
  const ring::Seats others = mode_ == Mode::kQueue ? AtWork() & ~ring::Only(seat_) : 0;
  if (others != 0) {
    return absl::StrCat(": the reader in pid ", page().pids[std::countr_zero(others)].Load(),
                        " is still at work on a frame, which may return to the queue");
  }
  if (expected_writers_ == 0) return "";
  return absl::StrCat(": ", passed_writers_, " of ", expected_writers_, " writers have ended");
}

absl::StatusOr<Frame> ReaderImpl::Recv(const RecvOptions& options) {
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  const absl::Cleanup update = [this] { UpdateDescriptor(); };
  const Waiting waiting(*this);
  std::optional<Taken> taken;
  const auto look = [&] { return Look(attachment, Intent::kTake, &taken); };
  const auto is_stuck = [this] { return UsesEverySlot(); };
  RETURN_IF_ERROR(AwaitUnlessStuck(*attachment, options.timeout, look, is_stuck).status());
  if (!taken) {
    constexpr absl::string_view kStuck =
        "this reader holds every slot, so no frame can come; drop earlier frames and their views,"
        " or give the writer more slots";
    if (options.timeout == absl::InfiniteDuration()) return Invalid(kStuck);
    const bool is_silent =
        !attachment->session().connection().CheckWorthAsking(Interruption().Within({})).ok();
    return absl::DeadlineExceededError(
        absl::StrCat("no frame came ", Within(options.timeout),
                     is_silent ? ", and the daemon does not answer" : "",
                     UsesEverySlot() ? absl::StrCat(": ", kStuck) : ExplainMissingEnd()));
  }
  return MakeFrame(*std::move(taken), options.stream);
}

absl::StatusOr<std::optional<Frame>> ReaderImpl::TryRecv(Stream stream, bool may_ask) {
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  const absl::Cleanup update = [this] { UpdateDescriptor(); };
  std::optional<Taken> taken;
  RETURN_IF_ERROR(Look(attachment, Intent::kTake, &taken, may_ask).status());
  if (!taken) return std::nullopt;
  return MakeFrame(*std::move(taken), stream);
}

absl::StatusOr<Frame> ReaderImpl::MakeFrame(Taken taken, Stream stream) {
  const auto description =
      ring::Description::Read(taken.use.ring->ring().description(taken.offer.slot));
  if (SlotUse& use = taken.use; unacked_ != nullptr) {
    use.delivery = std::make_shared<Delivery>(unacked_, use.attachment, use.ring, seat_, use.slot,
                                              taken.offer.sequence, taken.writer_pid);
    unacked_->Add(use.delivery);
  }
  ASSIGN_OR_RETURN(Buffer buffer,
                   MakeFrameBuffer(std::move(taken.use), description, stream, taken.is_shared));
  PinForFrame(buffer);
  Frame frame(std::move(buffer), description->table);
  frame.sequence_ = taken.offer.sequence;
  frame.deliveries_ = taken.offer.assignment.deliveries + 1;
  return frame;
}

absl::StatusOr<bool> ReaderImpl::Wait(absl::Duration timeout) {
  ASSIGN_OR_RETURN(const auto attachment, Enter());
  const Waiting waiting(*this);
  return Await(*attachment, timeout, [&] { return Look(attachment, Intent::kWait); });
}

}  // namespace bufsrv::internal
