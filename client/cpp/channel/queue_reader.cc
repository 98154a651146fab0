// What a ReaderImpl does only for a queue: it acknowledges dropped frames when the program asks for
// another, and takes turns with the other readers over returned frames and the end of the stream.
#include <sys/eventfd.h>

#include <algorithm>

#include "client/cpp/channel/reader.h"
#include "client/cpp/runtime/completion_queue.h"

namespace bufsrv::internal {

using ring::Readiness;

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
      std::ranges::find_if(inputs_, [](auto& each) { return !each.second.passed; });
  const uint64_t epoch = unpassed != inputs_.end() ? unpassed->second.writer.epoch() : open_epoch_;
  const uint64_t shown = waiting_ > 0 ? epoch + 1 : 0;
  if (page().waiting[seat_].Load() != shown) page().waiting[seat_].Store(shown);
}

absl::StatusOr<Readiness> ReaderImpl::Look(const std::shared_ptr<Attachment>& attachment,
                                           Intent intent, std::optional<Taken>* taken,
                                           bool may_ask) {
  if (mode_ != Mode::kQueue) return LookAtRings(attachment, intent, taken, may_ask);
  if (intent == Intent::kPeek && unacked_->has_dropped()) return Readiness::kReady;
  if (intent != Intent::kPeek) unacked_->AcknowledgeDropped();
  if (unacked_->has_error()) {
    if (intent != Intent::kTake) return Readiness::kReady;
    RETURN_IF_ERROR(unacked_->TakeError());
  }
  absl::StatusOr<Readiness> readiness = LookAtRings(attachment, intent, taken, may_ask);
  if (absl::IsOutOfRange(readiness.status())) {
    unacked_->NoteEndOfStream();
    CompletionQueue::Get().PollAll();  // as in Endpoint::Detach()
  } else if (readiness.value_or(Readiness::kReady) != Readiness::kReady && waiting_ > 0) {
    ShowWaiting();
  }
  return readiness;
}

void ReaderImpl::OnFrameDropped() {
  if (waiting_ > 0) page().frames.Ring();
  if (Selectable* const selectable = selectable_) {
    eventfd_write(selectable->event.get(), 1);
    selectable->was_raised = true;
    selectable->watch.Poke();
  }
}

Readiness ReaderImpl::AwaitOthers(uint64_t epoch) {
  Readiness readiness = Readiness::kReady;
  for (const auto& [id, input] : inputs_) {
    if (!input.ring_reader || input.writer.epoch() > epoch) continue;
    const Readiness others = input.ring_reader->AwaitOthers();
    if (others == Readiness::kPending) return others;
    if (others == Readiness::kNothing) readiness = others;
  }
  return readiness;
}

ring::Seats ReaderImpl::AtWork() const {
  ring::Seats seats = 0;
  for (const auto& [id, input] : inputs_) {
    if (input.ring_reader) seats |= input.ring_reader->AtWork();
  }
  return seats;
}

void ReaderImpl::BecomeIdleLocked() {
  for (auto& [id, input] : inputs_) {
    if (input.ring_reader) input.ring_reader->BecomeIdle();
  }
}

void ReaderImpl::BecomeIdle() {
  MutexLock lock(&mutex_);
  BecomeIdleLocked();
}

}  // namespace bufsrv::internal
