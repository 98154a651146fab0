#include "client/cpp/channel/open_endpoints.h"

#include <algorithm>
#include <cstdlib>

#include "absl/time/clock.h"
#include "client/cpp/channel/own_board.h"

namespace bufsrv::internal {
namespace {

constexpr absl::Duration kRound = absl::Milliseconds(40);
// When peers depend on us to open a gate, because the GPU cannot write to the board.
constexpr absl::Duration kQuickRound = absl::Microseconds(100);

// A normal exit finishes what is pending, unless a kernel seems never to end.
void FinishAtExit() {
  if (IsForked()) return;
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  while (Warden::Get().Sweep() && absl::Now() < deadline) absl::SleepFor(kQuickRound);
}

}  // namespace

Warden& Warden::Get() {
  static auto* const instance = new Warden;
  return *instance;
}

absl::Status Warden::Watch(const std::shared_ptr<Endpoint>& endpoint) {
  MutexLock lock(&mutex_);
  if (!running_) RETURN_IF_ERROR(StartThread([this] { Run(); }));
  running_ = true;
  endpoints_.push_back(endpoint);
  if (idle_) wake_.Signal();
  return absl::OkStatus();
}

std::vector<std::shared_ptr<Endpoint>> Warden::endpoints() {
  std::vector<std::shared_ptr<Endpoint>> open;
  std::vector<std::shared_ptr<Endpoint>> ended;  // dropped after the lock
  MutexLock lock(&mutex_);
  std::erase_if(endpoints_, [&](const std::weak_ptr<Endpoint>& weak) {
    std::shared_ptr<Endpoint> endpoint = weak.lock();
    const bool is_open = endpoint != nullptr && !endpoint->ended();
    (is_open ? open : ended).push_back(std::move(endpoint));
    return !is_open;
  });
  return open;
}

absl::Status Warden::OpenAfterWork(const Lease& lease, Stream stream) {
  absl::StatusOr<Fence> fence = Fence::Mark(lease.attachment->device(), stream);
  if (absl::IsUnavailable(fence.status())) {
    lease.attachment->Detach(EndReason::kLost);
    Fail(fence.status());
  }
  RETURN_IF_ERROR(fence.status());
  if (!fence->pending()) return lease.Open(), absl::OkStatus();
  OwnBoard& board = OwnBoard::Get();
  const uint32_t mark = board.NewMark();
  const bool on_board = board.WriteAfter(*fence, stream, mark).ok();
  lease.gate().Store(ring::MakeToken(lease.attachment->board(), mark));
  // A GPU's store wakes nobody, so a writer that sleeps must start to poll.
  lease.ring->ring().header().room.Ring();
  Add({lease, *std::move(fence), mark, on_board});
  return absl::OkStatus();
}

void Warden::Add(Pending pending) {
  // Exit handlers run newest first, so this one runs while CUDA is still there.
  [[maybe_unused]] static const int registered = std::atexit(FinishAtExit);
  absl::InlinedVector<Pending, 2> done;
  {
    MutexLock lock(&mutex_);
    // Each call retires more than it adds, so a steady stream needs no help from our thread.
    while (done.size() < 2 && !pending_.empty() && OwnBoard::Get().Shows(pending_.front().mark)) {
      done.push_back(std::move(pending_.front()));
      pending_.pop_front();
    }
    if (idle_ || !pending.on_board) wake_.Signal();
    pending_.push_back(std::move(pending));
  }
  for (const Pending& each : done) Open(each);
}

void Warden::Open(const Pending& pending) {
  // If this fails, a peer has read the board and the slot has moved on.
  pending.lease.gate().Replace(ring::MakeToken(pending.lease.attachment->board(), pending.mark),
                               ring::kOpen);
  pending.lease.Announce();
  if (pending.lease.kind == Lease::kWritten) pending.lease.attachment->page()->frames.Ring();
}

void Warden::Release(Lease lease, Stream stream) {
  const absl::Status status = OpenAfterWork(lease, stream);
  if (status.ok() || absl::IsUnavailable(status)) return;
  MutexLock lock(&mutex_);
  deferred_.push_back(std::move(lease));
  has_deferred_ = true;
}

void Warden::ReleaseDeferred() {
  std::vector<Lease> deferred;
  {
    MutexLock lock(&mutex_);
    deferred.swap(deferred_);
    has_deferred_ = false;
  }
  for (Lease& lease : deferred) Release(std::move(lease), {});
}

bool Warden::Sweep() {
  std::vector<Pending> done;
  std::vector<Pending> failed;
  absl::Status failure;
  mutex_.Lock();
  for (Pending& pending : std::exchange(pending_, {})) {
    const absl::StatusOr<bool> ended =
        OwnBoard::Get().Shows(pending.mark) ? true : pending.fence.HasEnded();
    failure.Update(ended.status());
    if (ended.ok() && !*ended) {
      pending_.push_back(std::move(pending));
    } else {
      (ended.ok() ? done : failed).push_back(std::move(pending));
    }
  }
  const bool waiting = !pending_.empty();
  mutex_.Unlock();
  for (const Pending& pending : done) Open(pending);
  for (const Pending& pending : failed) pending.lease.attachment->Detach(EndReason::kLost);
  if (!failure.ok()) Fail(failure);
  return waiting;
}

void Warden::Fail(const absl::Status& why) {
  for (const std::shared_ptr<Endpoint>& endpoint : endpoints()) endpoint->Fail(why);
}

void Warden::Run() {
  for (absl::Time tended = absl::InfinitePast();;) {
    bool exiting = true;
    UnlessExiting([&] {
      exiting = false;
      Sweep();
      if (absl::Now() - tended < kRound) return;
      tended = absl::Now();
      if (const absl::Status status = OwnBoard::Get().CheckGpus(); !status.ok()) Fail(status);
      for (const std::shared_ptr<Endpoint>& endpoint : endpoints()) endpoint->Prune();
    });
    if (exiting) return;
    MutexLock lock(&mutex_);
    idle_ = pending_.empty() && endpoints_.empty();
    const bool quick = !std::ranges::all_of(pending_, &Pending::on_board);
    wake_.WaitWithTimeout(&mutex_, idle_ ? absl::InfiniteDuration() : quick ? kQuickRound : kRound);
    idle_ = false;
  }
}

}  // namespace bufsrv::internal
