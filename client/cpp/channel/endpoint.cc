#include "client/cpp/channel/endpoint.h"

#include <chrono>

#include "client/cpp/channel/own_board.h"
#include "client/cpp/runtime/bell_pause.h"
#include "client/cpp/runtime/completion_queue.h"
#include "common/util/clock.h"
#include "common/util/trace.h"

namespace bufsrv::internal {

using namespace std::chrono_literals;

Endpoint::Endpoint(const char* role, std::string name,
                   const std::shared_ptr<Attachment>& attachment, std::shared_ptr<ring::Bell> bell)
    : role_(role),
      name_(std::move(name)),
      session_(&attachment->session()),
      page_(attachment->page()),
      next_spin_(BellPause::kLongSpin),
      guard_(std::make_shared<DetachGuard>(attachment)),
      bell_(std::move(bell)) {
  OwnBoard::Get().Prepare(attachment->device());
}

std::shared_ptr<DetachGuard> Endpoint::End(EndReason reason, const absl::Status& why) {
  std::shared_ptr<DetachGuard> guard;
  {
    MutexLock lock(&mutex_);
    if (ended_) return nullptr;
    why_ended_ = why;
    ended_well_ =
        reason == EndReason::kClosed
            ? CheckChannel(*guard_->attachment())
            : Invalid("the ", role_,
                      " is already lost, since its client was closed first or its GPU has failed");
    ended_ = true;
    guard_->set_reason(reason);
    guard = std::move(guard_);
  }
  OnEnd(reason);
  bell_->Ring();  // wakes the threads that wait in the endpoint
  return guard;
}

absl::Status Endpoint::Close(std::optional<bool> failed) {
  if (is_inherited()) return absl::OkStatus();
  CompletionQueue::Get().deferred().Retry();
  const EndReason reason = ReasonToClose(failed);
  const bool is_lost = reason == EndReason::kLost;
  return Detach(End(reason), is_lost ? MonotonicNow() + kLongestWorkWait : absl::InfiniteFuture());
}

absl::Status Endpoint::CloseWell() {
  RETURN_IF_ERROR(CheckNotInherited());
  RETURN_IF_ERROR(Close(/*failed=*/false));
  MutexLock lock(&mutex_);
  return ended_well_;
}

absl::Status Endpoint::Detach(std::shared_ptr<DetachGuard> guard, absl::Time deadline) {
  if (guard == nullptr) return absl::OkStatus();
  const std::shared_ptr<Attachment> attachment = guard->attachment();
  guard.reset();
  // Completes acknowledgements whose work has ended, in case the process exits without handlers.
  if (attachment->mode() == Mode::kQueue) CompletionQueue::Get().PollAll();
  const auto is_detached = [&] {
    if (!attachment->detached() && MonotonicNow() < deadline) CompletionQueue::Get().PollAll();
    return attachment->detached();
  };
  constexpr Backoff kBackoff = {.shortest = 10us, .longest = 2ms};
  ASSIGN_OR_RETURN(const bool detached,
                   WaitUntil(is_detached, kBackoff, Interruption(), deadline - MonotonicNow()));
  if (!detached) attachment->Detach(EndReason::kLost);
  const absl::Status status = AwaitDaemon(attachment->session(), Interruption().Within({}));
  // Without a daemon there is nothing left to close, and a silent one will read the message later.
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ? absl::OkStatus()
                                                                         : status;
}

void Endpoint::Fail(const absl::Status& why) {
  const auto guard = End(EndReason::kLost, Annotate(absl::StrCat("the ", role_, " is lost"), why));
  if (guard != nullptr) guard->attachment()->Detach(EndReason::kLost);
}

void Endpoint::PruneIfChanged() {
  const uint64_t version = page_->version.Load();
  if (std::exchange(pruned_version_, version) != version) Prune();
}

absl::StatusOr<Watch> Endpoint::WhenReady(std::function<void()> notify) {
  auto look = [weak = weak_from_this(), notify = std::move(notify)] {
    constexpr ring::Readiness kReady = ring::Readiness::kReady;
    const std::shared_ptr<Endpoint> endpoint = weak.lock();
    const ring::Readiness readiness =
        endpoint != nullptr ? endpoint->Peek().value_or(kReady) : kReady;
    if (readiness == kReady) notify();
    return readiness;
  };
  return Watch::Start(bell_, std::move(look));
}

absl::StatusOr<std::shared_ptr<Attachment>> Endpoint::Enter(std::shared_ptr<DetachGuard>* guard) {
  RETURN_IF_ERROR(CheckNotInherited());
  CompletionQueue::Get().deferred().Retry();
  MutexLock lock(&mutex_);
  RETURN_IF_ERROR(CheckOpen());
  RETURN_IF_ERROR(CheckChannel(*guard_->attachment()));
  if (guard != nullptr) *guard = guard_;
  return guard_->attachment();
}

absl::Status Endpoint::CheckNotInherited() const {
  if (!is_inherited()) return absl::OkStatus();
  return Unavailable("the ", role_,
                     " was opened before a fork, and stays the parent's; open one in this process");
}

absl::Status Endpoint::CheckChannel(const Attachment& attachment) const {
  if (!attachment.session().connection().alive()) return DaemonGone();
  if (page_->deleted.Load() != 0) return Deleted();
  return absl::OkStatus();
}

absl::StatusOr<bool> Endpoint::Await(const Attachment& attachment, absl::Duration timeout,
                                     Look look) {
  RETURN_IF_ERROR(CheckTimeout(timeout));
  ASSIGN_OR_RETURN(ring::Readiness readiness, look());
  if (readiness == ring::Readiness::kReady || timeout == absl::ZeroDuration()) {
    return readiness == ring::Readiness::kReady;
  }
  const Trace trace("wait on a channel");
  BellPause sleeper(*bell_, next_spin_.load(std::memory_order_relaxed));
  const auto is_ready = [&]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(CheckChannel(attachment));
    ASSIGN_OR_RETURN(readiness, look());
    return readiness == ring::Readiness::kReady;
  };
  const auto pause = [&](const WaitState& state) {
    sleeper.Pause(state, readiness == ring::Readiness::kPending);
  };
  // `look` fails once the endpoint has ended, and says why, so only Ctrl-C is left to interrupt.
  absl::StatusOr<bool> ready = WaitUntil(is_ready, pause, Interruption(), timeout);
  next_spin_.store(sleeper.NextSpin(), std::memory_order_relaxed);
  return ready;
}

absl::StatusOr<bool> Endpoint::AwaitUnlessStuck(const Attachment& attachment,
                                                absl::Duration timeout, Look look,
                                                absl::FunctionRef<bool()> is_stuck) {
  if (timeout != absl::InfiniteDuration()) return Await(attachment, timeout, look);
  // `is_stuck` is not asked at once, since another thread may be about to drop a frame, or the
  // writer may be about to close.
  for (;;) {
    ASSIGN_OR_RETURN(const bool ready, Await(attachment, absl::Seconds(1), look));
    if (ready || is_stuck()) return ready;
  }
}

absl::Status Deleted() { return absl::NotFoundError("the channel has been deleted"); }

}  // namespace bufsrv::internal
