// What a ReaderImpl does only for a queue: it acknowledges dropped frames when the program asks for
// another, and takes turns with the other readers over returned frames and the end of the stream.
#include <sys/eventfd.h>

#include <algorithm>

#include "client/cpp/channel/reader.h"
#include "client/cpp/runtime/completion_queue.h"

namespace bufsrv::internal {

using ring::Outlook;

ReaderImpl::Waiting::Waiting(ReaderImpl& reader) : reader_(reader) {
  if (reader_.mode_ == Mode::kQueue) ++reader_.waiting_;
}

ReaderImpl::Waiting::~Waiting() {
  if (reader_.mode_ != Mode::kQueue || reader_.is_inherited()) return;
  if (--reader_.waiting_ == 0) reader_.ShowWaiting();
}

void ReaderImpl::ShowWaiting() {
  MutexLock lock(&mutex_);
  if (ended()) return;  // The seat may be another reader's by now.
  const auto unpassed =
      std::ranges::find_if(feeds_, [](auto& each) { return !each.second.passed; });
  const uint64_t epoch = unpassed != feeds_.end() ? unpassed->second.writer.epoch() : open_epoch_;
  const uint64_t shown = waiting_ > 0 ? epoch + 1 : 0;
  if (page().waiting[seat_].Load() != shown) page().waiting[seat_].Store(shown);
}

absl::StatusOr<Outlook> ReaderImpl::Look(const std::shared_ptr<Attachment>& attachment,
                                         Intent intent, std::optional<Taken>* taken, bool may_ask) {
  if (mode_ != Mode::kQueue) return LookAtRings(attachment, intent, taken, may_ask);
  if (intent == Intent::kPeek && ledger_->has_dropped()) return Outlook::kReady;
  if (intent != Intent::kPeek) ledger_->NoteAsk();
  if (ledger_->has_error()) {
    if (intent != Intent::kTake) return Outlook::kReady;
    RETURN_IF_ERROR(ledger_->TakeError());
  }
  absl::StatusOr<Outlook> outlook = LookAtRings(attachment, intent, taken, may_ask);
  if (absl::IsOutOfRange(outlook.status())) {
    ledger_->NoteEndOfStream();
    CompletionQueue::Get().PollAll();  // as in Endpoint::Detach()
  } else if (outlook.value_or(Outlook::kReady) != Outlook::kReady && waiting_ > 0) {
    ShowWaiting();
  }
  return outlook;
}

void ReaderImpl::OnFrameDropped() {
  if (waiting_ > 0) page().frames.Ring();
  if (Selectable* const selectable = selectable_) {
    eventfd_write(selectable->event.get(), 1);
    selectable->was_raised = true;
    selectable->watch.Poke();
  }
}

Outlook ReaderImpl::AwaitOthers(uint64_t epoch) {
  Outlook outlook = Outlook::kReady;
  for (const auto& [id, feed] : feeds_) {
    if (!feed.ring_reader || feed.writer.epoch() > epoch) continue;
    const Outlook others = feed.ring_reader->AwaitOthers();
    if (others == Outlook::kPending) return others;
    if (others == Outlook::kNothing) outlook = others;
  }
  return outlook;
}

ring::Seats ReaderImpl::AtWork() const {
  ring::Seats seats = 0;
  for (const auto& [id, feed] : feeds_) {
    if (feed.ring_reader) seats |= feed.ring_reader->AtWork();
  }
  return seats;
}

void ReaderImpl::BecomeIdleLocked() {
  for (auto& [id, feed] : feeds_) {
    if (feed.ring_reader) feed.ring_reader->BecomeIdle();
  }
}

void ReaderImpl::BecomeIdle() {
  MutexLock lock(&mutex_);
  BecomeIdleLocked();
}

}  // namespace bufsrv::internal
