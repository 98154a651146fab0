#include "client/cpp/channel/unacked_frames.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"

namespace bufsrv::internal {
namespace {

// A program that catches its failures and goes on would otherwise never hear of a bad frame.
constexpr int kMostFailures = 20;

struct AllTrackers {
  Mutex mutex;
  absl::flat_hash_set<UnackedFrames*> trackers ABSL_GUARDED_BY(mutex);
};

std::vector<std::shared_ptr<UnackedFrames>> ListTrackers() {
  std::vector<std::shared_ptr<UnackedFrames>> trackers;
  auto& all = OnePerProcess<AllTrackers>();
  MutexLock lock(&all.mutex);
  for (UnackedFrames* const each : all.trackers) {
    if (auto unacked = each->weak_from_this().lock()) trackers.push_back(std::move(unacked));
  }
  return trackers;
}

}  // namespace

UnackedFrames::UnackedFrames(std::function<void()> on_drop) : on_drop_(std::move(on_drop)) {
  auto& all = OnePerProcess<AllTrackers>();
  MutexLock lock(&all.mutex);
  all.trackers.insert(this);
}

UnackedFrames::~UnackedFrames() {
  auto& all = OnePerProcess<AllTrackers>();
  MutexLock lock(&all.mutex);
  all.trackers.erase(this);
}

void UnackedFrames::Apply(Delivery& delivery, FrameOutcome outcome) {
  const ring::Ring& ring = delivery.ring->ring();
  if (outcome == FrameOutcome::kDone || outcome == FrameOutcome::kDoneWithViews) {
    delivery.state = Delivery::kAcknowledged;
    ring::Acknowledge(ring, delivery.seat, delivery.slot, outcome == FrameOutcome::kDoneWithViews);
    // The daemon sets `ended` and then loads the assignments. This does the reverse, so at least
    // one of the two sees the other's store.
    if (ring.header().ended.Load() != 0) delivery.attachment->ReportProgress();
    return;
  }
  delivery.state = Delivery::kReturned;
  if (outcome == FrameOutcome::kFailed &&
      delivery.ring->CountFailure(delivery.slot, delivery.sequence) % kMostFailures == 0) {
    errors_.push_back(absl::FailedPreconditionError(
        absl::StrCat("this reader has failed ", kMostFailures, " times on frame ",
                     delivery.sequence, " of the writer in pid ", delivery.writer_pid,
                     ", which stays in the queue; to give up on a frame, acknowledge it")));
    has_error_ = true;
  }
  delivery.ring->GiveBack(delivery.seat, delivery.slot, outcome != FrameOutcome::kUnseen);
}

void UnackedFrames::SettleEach(absl::FunctionRef<std::optional<FrameOutcome>(Delivery&)> judge) {
  absl::InlinedVector<std::shared_ptr<Delivery>, 2> settled;  // These may unmap, after the lock.
  MutexLock lock(&mutex_);
  bool has_dropped = false;
  std::erase_if(unsettled_,
                [&](const std::shared_ptr<Delivery>& each) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                  const std::optional<FrameOutcome> outcome = judge(*each);
                  if (outcome) {
                    Apply(*each, *outcome);
                    settled.push_back(each);
                  }
                  has_dropped |= each->state == Delivery::kDropped;
                  return outcome.has_value();
                });
  has_dropped_ = has_dropped;
}

void UnackedFrames::MarkEnd() {
  const auto open = std::ranges::count_if(
      unsettled_, [](const auto& each) { return each->state != Delivery::kClosing; });
  for (const std::shared_ptr<Delivery>& each : unsettled_) {
    each->is_past_end = true;
    each->is_one_of_several |= open > 1;
  }
}

FrameOutcome UnackedFrames::OutcomePastEnd(const Delivery& delivery) const {
  // A reader that takes frames ahead of its work, as for a thread pool, reaches the end before
  // their jobs have begun. A job that is then cancelled drops its frame.
  const bool is_unfinished = delivery.is_one_of_several && closes_explicitly_;
  return is_unfinished ? FrameOutcome::kUnfinished : FrameOutcome::kDone;
}

std::optional<FrameOutcome> UnackedFrames::OutcomeByReader(Delivery& delivery) {
  // The daemon returns a lost reader's frames too, but it may be paused.
  if (reader_ == ReaderState::kLost) return FrameOutcome::kUnfinished;
  delivery.is_past_end |= reader_ == ReaderState::kClosed;
  if (delivery.state != Delivery::kDropped) return std::nullopt;
  if (delivery.is_past_end) return OutcomePastEnd(delivery);
  return reader_ == ReaderState::kDropped ? std::optional(FrameOutcome::kUnfinished) : std::nullopt;
}

void UnackedFrames::Add(const std::shared_ptr<Delivery>& delivery) {
  MutexLock lock(&mutex_);
  // Another thread may have ended the reader meanwhile.
  if (const auto outcome = OutcomeByReader(*delivery)) return Apply(*delivery, *outcome);
  unsettled_.push_back(delivery);
}

bool UnackedFrames::HasReturned(const Delivery& delivery) {
  MutexLock lock(&mutex_);
  return delivery.state == Delivery::kReturned;
}

bool UnackedFrames::BeginClosing(Delivery& delivery) {
  MutexLock lock(&mutex_);
  if (delivery.state != Delivery::kInUse) return false;
  delivery.state = Delivery::kClosing;
  return true;
}

void UnackedFrames::Settle(const Delivery& delivery, FrameOutcome outcome) {
  SettleEach(
      [&](Delivery& each) { return &each == &delivery ? std::optional(outcome) : std::nullopt; });
}

void UnackedFrames::NoteDropped(Delivery& delivery, bool unwinding) {
  SettleEach([&](Delivery& each)
                 ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> std::optional<FrameOutcome> {
                   if (&each != &delivery || each.state != Delivery::kInUse) return std::nullopt;
                   each.state = Delivery::kDropped;
                   return unwinding ? FrameOutcome::kFailed : OutcomeByReader(each);
                 });
  if (has_dropped_) on_drop_();
}

void UnackedFrames::UnlessReturned(const Delivery& delivery, absl::FunctionRef<void()> change) {
  MutexLock lock(&mutex_);
  if (delivery.state != Delivery::kReturned) change();
}

void UnackedFrames::AcknowledgeDropped() {
  if (!has_dropped_) return;
  SettleEach([](Delivery& each) {
    return each.state == Delivery::kDropped ? std::optional(FrameOutcome::kDone) : std::nullopt;
  });
}

absl::Status UnackedFrames::TakeError() {
  MutexLock lock(&mutex_);
  if (errors_.empty()) return absl::OkStatus();
  absl::Status error = std::move(errors_.front());
  errors_.erase(errors_.begin());
  has_error_ = !errors_.empty();
  return error;
}

void UnackedFrames::NoteEndOfStream() {
  {
    MutexLock lock(&mutex_);
    MarkEnd();
  }
  SettleEach([this](Delivery& each)
                 ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return OutcomeByReader(each); });
}

void UnackedFrames::NoteReaderEnded(ReaderState how) {
  {
    MutexLock lock(&mutex_);
    if (reader_ != ReaderState::kOpen) return;
    reader_ = how;
    if (how == ReaderState::kClosed) MarkEnd();
  }
  SettleEach([this](Delivery& each)
                 ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return OutcomeByReader(each); });
}

std::shared_ptr<Delivery> UnackedFrames::NewestOf(uint64_t loop) {
  MutexLock lock(&mutex_);
  const auto found = std::find_if(unsettled_.rbegin(), unsettled_.rend(),
                                  [&](const auto& each) { return each->loop == loop; });
  return found != unsettled_.rend() ? *found : nullptr;
}

void UnackedFrames::FailLoop(uint64_t loop) {
  const std::shared_ptr<Delivery> newest = NewestOf(loop);
  SettleEach([&](Delivery& each) -> std::optional<FrameOutcome> {
    if (each.loop != loop || each.state == Delivery::kClosing) return std::nullopt;
    return &each == newest.get() ? FrameOutcome::kFailed : FrameOutcome::kUnfinished;
  });
}

void UnackedFrames::ForgetLoop(uint64_t loop) {
  MutexLock lock(&mutex_);
  for (const std::shared_ptr<Delivery>& each : unsettled_) {
    if (each->loop == loop) each->loop = 0;
  }
}

ring::Seats UnackedFrames::SeatsWithFramesDroppedHere(const MappedRing& ring) {
  ring::Seats seats = 0;
  for (const std::shared_ptr<UnackedFrames>& unacked : ListTrackers()) {
    MutexLock lock(&unacked->mutex_);
    for (const std::shared_ptr<Delivery>& each : unacked->unsettled_) {
      if (each->state == Delivery::kDropped && each->receiver == std::this_thread::get_id() &&
          each->ring->IsSameRing(ring)) {
        seats |= ring::Only(each->seat);
      }
    }
  }
  return seats;
}

void UnackedFrames::SettleAtExit(bool failed, bool all) {
  for (const std::shared_ptr<UnackedFrames>& unacked : ListTrackers()) {
    unacked->SettleEach([&](Delivery& each) -> std::optional<FrameOutcome> {
      if (!(each.is_past_end || all) || each.state == Delivery::kClosing) return std::nullopt;
      return failed || !each.is_past_end ? FrameOutcome::kUnfinished
                                         : unacked->OutcomePastEnd(each);
    });
  }
}

}  // namespace bufsrv::internal
