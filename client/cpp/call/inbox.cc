#include "client/cpp/call/inbox.h"

#include <unistd.h>

#include <algorithm>

#include "client/cpp/runtime/bell_pause.h"
#include "client/cpp/runtime/fence.h"

namespace bufsrv::internal {

using ring::CallState;

std::vector<ring::Candidate> Inbox::Choose(const std::vector<TakenCall>& begun) {
  Prune();
  arrivals_ = page_.arrivals.Load();
  const CallState* const first = begun.empty() ? nullptr : &begun.front().state;
  return ring::Choose(page_, {max_batch_ - begun.size(), stacks_, first}, MonotonicNow());
}

absl::StatusOr<std::vector<TakenCall>> Inbox::Take(absl::Duration max_wait) {
  std::vector<TakenCall> calls;
  absl::Time end = absl::InfiniteFuture();
  for (;;) {
    if (!membership_->connection().alive()) return DaemonGone();
    const std::vector<ring::Candidate> chosen = Choose(calls);
    const size_t expected = calls.size() + chosen.size();
    ASSIGN_OR_RETURN(const bool may_grow, Claim(chosen, calls));
    if (!may_grow || calls.size() == max_batch_) return calls;
    // Another replica has got some of those, and others may be waiting still.
    if (calls.size() < expected && !*target_.closed) continue;
    if (!calls.empty()) {
      if (!calls.front().state.may_have_company(stacks_)) return calls;
      end = std::min(end, MonotonicNow() + max_wait);
    }
    ASSIGN_OR_RETURN(const bool has_arrived, AwaitArrival(end - MonotonicNow()));
    if (!has_arrived) return calls;
  }
}

absl::StatusOr<std::vector<TakenCall>> Inbox::TakeIfFull() {
  std::vector<TakenCall> calls;
  if (page_.replicas.Load() > 1) return calls;
  const std::vector<ring::Candidate> chosen = Choose(calls);
  if (chosen.size() == max_batch_ && !chosen.front().state.is_suspect) {
    RETURN_IF_ERROR(Claim(chosen, calls).status());
  }
  return calls;
}

absl::StatusOr<bool> Inbox::AwaitArrival(absl::Duration timeout) {
  // Callers that have just had their replies often call again at once.
  BellPause sleeper(page_.changed, BellPause::kLongSpin);
  const auto has_arrived = [this]() -> absl::StatusOr<bool> {
    if (!membership_->connection().alive()) return DaemonGone();
    Prune();
    return page_.arrivals.Load() != arrivals_;
  };
  const auto pause = [&](const WaitState& state) { sleeper.Pause(state); };
  return WaitUntil(has_arrived, pause, target_.interruption(), timeout);
}

absl::StatusOr<bool> Inbox::Claim(absl::Span<const ring::Candidate> candidates,
                                  std::vector<TakenCall>& calls) {
  const absl::Time now = MonotonicNow();
  calls.reserve(calls.size() + candidates.size());
  for (const ring::Candidate& candidate : candidates) {
    if (!ring::Take(candidate, membership_->index(), now)) continue;
    TakenCall call = {candidate.call, candidate.state};
    const absl::Status opened = Open(call, ring::kHostSide);
    if (absl::IsNotFound(opened)) {  // Its caller has gone.
      Settle(call.ref, CallState::kAnswered);
      continue;
    }
    RETURN_IF_ERROR(opened);
    const Buffer& host = *call.buffers[ring::kHostSide];
    const bool is_alike = !calls.empty() && calls.front().request->Describes(host);
    if (stacks_ && !calls.empty() && !is_alike) {
      Settle(call.ref, CallState::kWaiting);  // Its signature is the same only by chance.
      return false;
    }
    const absl::Status status = [&] {
      if (is_alike) {
        call.request = calls.front().request;
      } else {
        ASSIGN_OR_RETURN(Manifest manifest, Manifest::Read(host));
        RETURN_IF_ERROR(membership_->CheckKind(manifest.kind(), target_.pickles));
        call.request = std::make_shared<const Manifest>(std::move(manifest));
      }
      return call.request->bytes(ring::kGpuSide) > 0 ? Open(call, ring::kGpuSide)
                                                     : absl::OkStatus();
    }();
    if (!status.ok()) {
      Message error = Message::Error(Annotate("the replica cannot take the request", status));
      RETURN_IF_ERROR(CheckGoesOn(status));
      RETURN_IF_ERROR(Answer({&call, 1}, {&error, 1}));
    } else {
      calls.push_back(std::move(call));
    }
  }
  return true;
}

absl::Status Inbox::Open(TakenCall& call, ring::Side side) {
  const uint64_t id = call.ref.slot->buffers[side].Load();
  auto found = known_.find(id);
  if (found == known_.end()) {
    ASSIGN_OR_RETURN(SharedBuffer buffer, membership_->Open(id, Interruption()));
    found = known_.emplace(id, Known{std::move(buffer), call.ref, side, /*is_own=*/false}).first;
  }
  call.buffers[side] = found->second.buffer;
  return absl::OkStatus();
}

void Inbox::Prune() {
  const uint64_t drops = page_.drops.Load();
  if (std::exchange(drops_, drops) == drops) return;
  absl::erase_if(known_, [](const auto& each) {
    const Known& known = each.second;
    return known.call.stub->is_open.Load() == 0 ||
           known.call.slot->buffers[known.side].Load() != each.first;
  });
}

bool Inbox::GiveBackStale(std::vector<TakenCall>& calls) {
  const absl::Time now = MonotonicNow();
  const auto give_back = [&](const TakenCall& call) {
    if (!call.ref.slot->Load().is_withdrawn && call.ref.slot->deadline.Load() > now) return false;
    Settle(call.ref, CallState::kWaiting);
    return true;
  };
  return std::erase_if(calls, give_back) > 0;
}

absl::Status Inbox::CheckGoesOn(const absl::Status& failure) const {
  if (absl::IsCancelled(failure)) return failure;
  if (!membership_->connection().IsAliveNow()) return DaemonGone();
  const absl::StatusOr<Fence> fence = Fence::Mark(Device::Cpu(), {});
  return fence.ok() ? fence->failure() : absl::OkStatus();
}

absl::StatusOr<Manifest> Inbox::MakeRoom(TakenCall& call, const Message& reply,
                                         absl::Time deadline) {
  const Device destination = call.request ? call.request->reply_device() : Device::Cpu();
  ASSIGN_OR_RETURN(Manifest manifest, Manifest::OfReply(reply, destination));
  if (manifest.bytes(ring::kGpuSide) > 0 && call.ref.slot->buffers[ring::kGpuSide].Load() != 0) {
    RETURN_IF_ERROR(Open(call, ring::kGpuSide));
  }
  for (const ring::Side side : {ring::kHostSide, ring::kGpuSide}) {
    while (!manifest.Fits(call.buffers, side)) {
      absl::StatusOr<SharedBuffer> larger = membership_->Allocate(manifest, side, Interruption());
      if (absl::IsDeadlineExceeded(larger.status()) && MonotonicNow() < deadline) {
        Prune();
        continue;
      }
      ASSIGN_OR_RETURN(call.buffers[side], std::move(larger));
    }
  }
  return manifest;
}

absl::Status Inbox::Answer(absl::Span<TakenCall> calls, absl::Span<Message> replies) {
  // Requests may fill the daemon's memory, and only an answer makes a caller free any.
  const absl::Time deadline = MonotonicNow() + absl::Seconds(3);
  // An error of this length fits in any call's buffer.
  const auto fail = [&](size_t index, const absl::Status& status) {
    replies[index] = Message::Error(absl::StrCat("the replica cannot send the reply: ",
                                                 status.message().substr(0, kLeastCallBytes / 2)));
    return *Manifest::OfReply(replies[index], Device::Cpu());
  };
  std::vector<Manifest> manifests;
  manifests.reserve(calls.size());
  for (size_t index = 0; index < calls.size(); ++index) {
    if (calls[index].ref.slot->Load().is_withdrawn) replies[index] = {Message::kDict, {}};
    if (replies[index].kind == Message::kError) {
      replies[index] =
          Message::Error(absl::StrCat("in pid ", getpid(), ": ", replies[index].text.bytes));
    }
    absl::StatusOr<Manifest> manifest = MakeRoom(calls[index], replies[index], deadline);
    if (!manifest.ok()) RETURN_IF_ERROR(CheckGoesOn(manifest.status()));
    manifests.push_back(manifest.ok() ? *std::move(manifest) : fail(index, manifest.status()));
  }

  std::vector<kernels::Pair> pairs;
  for (size_t index = 0; index < calls.size(); ++index) {
    manifests[index].Write(replies[index], calls[index].buffers, pairs);
  }
  if (const absl::Status copied = kernels::CopyMany(pairs); !copied.ok()) {
    RETURN_IF_ERROR(CheckGoesOn(copied));
    for (size_t index = 0; index < calls.size(); ++index) {
      fail(index, copied).Write(replies[index], calls[index].buffers, pairs);
    }
  }

  page_.calls.Increment(calls.size());
  page_.failures.Increment(std::ranges::count(replies, Message::kError, &Message::kind));
  for (const TakenCall& call : calls) {
    for (const ring::Side side : {ring::kHostSide, ring::kGpuSide}) {
      const uint64_t id = IdOf(call.buffers[side]);
      if (id == 0 || id == call.ref.slot->buffers[side].Load()) continue;
      known_.emplace(id, Known{call.buffers[side], call.ref, side, /*is_own=*/true});
      call.ref.slot->buffers[side].Store(id);
      ring::AnnounceDrop(page_);
    }
    Settle(call.ref, CallState::kAnswered);
  }
  return absl::OkStatus();
}

void Inbox::GiveBackAll() {
  page_.busy.ForEach([this](int index) {
    ring::StubPage& stub = page_.stubs[index];
    stub.in_use.ForEach([&](int call) { Settle({&stub, &stub.calls[call]}, CallState::kWaiting); });
  });
  const auto are_opened = [this] {
    return std::ranges::none_of(known_, [](const auto& each) {
      const Known& known = each.second;
      return known.is_own && known.call.stub->is_open.Load() != 0 &&
             known.call.slot->Load().phase == CallState::kAnswered;
    });
  };
  constexpr Backoff kBackoff = {.shortest = std::chrono::microseconds(100), .longest = kWaitSlice};
  WaitUntil(are_opened, kBackoff, Interruption(), absl::Seconds(1)).IgnoreError();
}

}  // namespace bufsrv::internal
