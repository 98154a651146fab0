#include "client/cpp/channel/endpoint.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "absl/time/clock.h"
#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/channel/own_board.h"
#include "common/util/trace.h"

namespace bufsrv::internal {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::nanoseconds;
using namespace std::chrono_literals;

// A sleeper wakes in about 10 us, so a wait spins first: briefly, or for longer if the last wait
// was that short. After the brief spin it yields, in case the peer needs this core.
constexpr nanoseconds kBriefSpin = 10us;
constexpr nanoseconds kLongSpin = 200us;
// For a GPU, as in Fence::Wait().
constexpr nanoseconds kPendingSpin = 1ms;

void Relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

Endpoint::Endpoint(const char* role, std::string name,
                   const std::shared_ptr<Attachment>& attachment)
    : role_(role),
      name_(std::move(name)),
      session_(&attachment->session()),
      page_(attachment->page()),
      shares_{attachment, nullptr},
      reason_(std::make_shared<EndReason>(EndReason::kWithdrawn)) {
  shares_.farewell = {nullptr,
                      [attachment, reason = reason_](void*) { attachment->Detach(*reason); }};
  if (attachment->device().is_gpu()) OwnBoard::Get().Prepare(attachment->device().index());
}

void Endpoint::Begin() {
  MutexLock lock(&mutex_);
  if (!ended_) *reason_ = EndReason::kClosed;
}

Endpoint::Shares Endpoint::End(EndReason reason, const absl::Status& why) {
  Shares shares;
  {
    MutexLock lock(&mutex_);
    if (ended_) return shares;
    why_ended_ = why;
    ended_ = true;
    *reason_ = reason;
    shares = std::move(shares_);
  }
  LetGo();
  return shares;
}

absl::Status Endpoint::Close(EndReason reason) {
  if (IsForked()) return absl::OkStatus();
  Warden::Get().CatchUp();
  const std::shared_ptr<Attachment> attachment =
      End(reason, Invalid("the ", role_, " is closed")).attachment;
  if (attachment == nullptr) return absl::OkStatus();
  const auto look = [&] {
    Warden::Get().Sweep();
    return attachment->detached();
  };
  for (absl::Duration nap = absl::Microseconds(10); !look();
       nap = std::min(nap * 1.25, absl::Milliseconds(2))) {
    RETURN_IF_ERROR(Interruption().Check());
    absl::SleepFor(nap);
  }
  const absl::Status status = AwaitDaemon(attachment->session(), {});
  // Without a daemon there is nothing left to close.
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

void Endpoint::Fail(const absl::Status& why) {
  const Shares shares =
      End(EndReason::kLost, Annotate(absl::StrCat("the ", role_, " is lost"), why));
  if (shares.attachment != nullptr) shares.attachment->Detach(EndReason::kLost);
}

absl::Status Endpoint::CheckOpen() const { return why_ended_; }

absl::StatusOr<std::shared_ptr<Attachment>> Endpoint::Enter(std::shared_ptr<void>* farewell) {
  RETURN_IF_ERROR(CheckNotForked());
  Warden::Get().CatchUp();
  MutexLock lock(&mutex_);
  RETURN_IF_ERROR(CheckOpen());
  RETURN_IF_ERROR(CheckChannel(*shares_.attachment));
  if (farewell != nullptr) *farewell = shares_.farewell;
  return shares_.attachment;
}

absl::Status Endpoint::CheckChannel(const Attachment& attachment) const {
  if (!attachment.session().connection().alive()) return DaemonGone();
  if (page_->deleted.Load() != 0) return Deleted();
  return absl::OkStatus();
}

absl::StatusOr<bool> Endpoint::Await(const Attachment& attachment, ring::Bell& bell,
                                     absl::Duration timeout, Look look) {
  RETURN_IF_ERROR(CheckTimeout(timeout));
  ASSIGN_OR_RETURN(ring::Outlook outlook, look());
  if (outlook == ring::Outlook::kReady || timeout == absl::ZeroDuration()) {
    return outlook == ring::Outlook::kReady;
  }
  const nanoseconds limit = absl::ToChronoNanoseconds(timeout);
  const Trace trace("wait on a channel");
  const nanoseconds slice = absl::ToChronoNanoseconds(Interruption::kWaitSlice);
  const nanoseconds spin = last_wait_was_short_ ? kLongSpin : kBriefSpin;
  const Clock::time_point start = Clock::now();
  nanoseconds waited = {};
  nanoseconds checked = {};
  nanoseconds pending_since = {};
  uint32_t heard = 0;  // what Listen() has returned, which is never 0
  while (outlook != ring::Outlook::kReady && waited < limit) {
    const bool pending = outlook == ring::Outlook::kPending;
    if (!pending) pending_since = waited;
    if (waited < kBriefSpin) {
      Relax();
    } else if (pending ? waited - pending_since < kPendingSpin : waited < spin) {
      sched_yield();
    } else if (heard == 0) {
      heard = bell.Listen();
    } else {
      const nanoseconds nap =
          pending ? std::min((waited - pending_since) / 16, kPendingSpin) : slice;
      bell.Sleep(std::exchange(heard, 0), std::min(nap, limit - waited));
      if (!pending) pending_since = Clock::now() - start;
    }
    waited = Clock::now() - start;
    if (waited - checked >= slice) {
      RETURN_IF_ERROR(Interruption().Check());
      checked = waited;
    }
    RETURN_IF_ERROR(CheckChannel(attachment));
    ASSIGN_OR_RETURN(outlook, look());
  }
  last_wait_was_short_.store(waited < kLongSpin, std::memory_order_relaxed);
  return outlook == ring::Outlook::kReady;
}

absl::StatusOr<bool> Endpoint::AwaitUnlessStuck(const Attachment& attachment, ring::Bell& bell,
                                                absl::Duration timeout, Look look,
                                                absl::FunctionRef<bool()> is_stuck) {
  if (timeout != absl::InfiniteDuration()) return Await(attachment, bell, timeout, look);
  // Not at once: another thread may be about to drop a frame, or the writer to close.
  for (;;) {
    ASSIGN_OR_RETURN(const bool ready, Await(attachment, bell, absl::Seconds(1), look));
    if (ready || is_stuck()) return ready;
  }
}

absl::Status Deleted() { return absl::NotFoundError("the channel has been deleted"); }

absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout >= absl::ZeroDuration()) return absl::OkStatus();
  return TimeoutFromWire(absl::ToDoubleSeconds(timeout)).status();
}

absl::Status CloseEndpoints(const Session* session, EndReason reason) {
  absl::Status status;
  if (IsForked()) return status;
  for (const std::shared_ptr<Endpoint>& endpoint : Warden::Get().endpoints()) {
    if (session != nullptr && !endpoint->Uses(*session)) continue;
    if (status.ok()) status = endpoint->Close(reason);
    endpoint->End(reason);  // after Ctrl-C, without waiting
  }
  return status;
}

absl::Status EndChannels(bool lost) {
  return CloseEndpoints(nullptr, lost ? EndReason::kLost : EndReason::kClosed);
}

}  // namespace bufsrv::internal
