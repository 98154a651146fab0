#include "client/cpp/call/caller.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cpp/channel/sending.h"

namespace bufsrv::internal {
namespace {

using ring::CallState;

// The last of these it meets alone.
constexpr int kMostDeaths = 3;

absl::Status RemoteFailure(absl::string_view text) {
  const auto add = [](std::string* out, absl::string_view line) { *out += Printable(line); };
  return absl::UnknownError(absl::StrJoin(absl::StrSplit(text, '\n'), "\n", add));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Caller>> Caller::Make(Target target) {
  RETURN_IF_ERROR(Annotate("stub", CheckName(target.name)));
  if (*target.closed) return Annotate("stub", target.interruption().Check());
  return std::make_shared<Caller>(std::move(target));
}

std::shared_ptr<StubSlots> Caller::Current::Get() {
  MutexLock lock(&mutex);
  return slots != nullptr && !slots->is_over() ? slots : nullptr;
}

void Caller::Current::Forget(const std::shared_ptr<StubSlots>& old) {
  MutexLock lock(&mutex);
  if (slots == old) slots = nullptr;
}

absl::Status Caller::Join(const Interruption& interruption) {
  if (current()->Get() != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(auto membership, Membership::Join(target_, /*is_replica=*/false, interruption));
  auto slots = std::make_shared<StubSlots>(std::move(membership), target_.closed);
  RETURN_IF_ERROR(
      slots->StartWatch([owner = std::weak_ptr(current()), weak = std::weak_ptr(slots)] {
        const std::shared_ptr<StubSlots> watched = weak.lock();
        if (watched == nullptr) return ring::Readiness::kNothing;
        if (const auto known = watched->is_over() ? owner.lock() : nullptr) known->Forget(watched);
        return watched->Tend();
      }));
  // Of threads that race here, the first keeps its slots.
  Current& known = *current();
  MutexLock lock(&known.mutex);
  if (known.slots == nullptr || known.slots->is_over()) known.slots.swap(slots);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<OutgoingCall>> OutgoingCall::Start(std::shared_ptr<Caller> caller,
                                                                  Message request,
                                                                  Options options) {
  return Doing("call", [&]() -> absl::StatusOr<std::unique_ptr<OutgoingCall>> {
    RETURN_IF_ERROR(CheckTimeout(options.timeout));
    ASSIGN_OR_RETURN(Manifest manifest, Manifest::OfRequest(request));
    ASSIGN_OR_RETURN(Fence written, Fence::Mark(Device::Cpu(), {}));
    RETURN_IF_ERROR(written.failure());
    return std::make_unique<OutgoingCall>(std::move(caller), std::move(request),
                                          std::move(manifest), std::move(written),
                                          std::move(options));
  });
}

OutgoingCall::OutgoingCall(std::shared_ptr<Caller> caller, Message request, Manifest manifest,
                           Fence written, Options options)
    : caller_(std::move(caller)),
      request_(std::move(request)),
      manifest_(std::move(manifest)),
      written_(std::move(written)),
      timeout_(options.timeout),
      uploads_small_reply_(options.uploads_small_reply),
      interruption_(caller_->target_.interruption().StrictlyWithin(timeout_)) {
  turn_.bytes = manifest_.bytes();
  turn_.notify = std::move(options.notify);
}

OutgoingCall::~OutgoingCall() { birth_.is_inherited() ? Abandon(std::move(slots_)) : Leave(); }

void OutgoingCall::Leave() {
  if (slots_ != nullptr) std::exchange(slots_, nullptr)->Leave(turn_);
  stage_ = kUnjoined;
}

absl::StatusOr<Message> OutgoingCall::Finish() {
  for (;;) {
    ASSIGN_OR_RETURN(const Next next, Advance());
    if (next == Next::kDone) return TakeReply();
    RETURN_IF_ERROR(next == Next::kStep ? Step() : Named(Await()));
  }
}

absl::StatusOr<OutgoingCall::Next> OutgoingCall::AdvanceQuickly() {
  if (birth_.is_inherited()) return Unavailable("the call is the parent process's");
  for (;;) {
    if (stage_ == kSubmitted) RETURN_IF_ERROR(Collect());
    if (stage_ == kDone) return Next::kDone;
    if (stage_ != kAnswered) {
      if (*caller_->target_.closed) return interruption_.Check();
      if (IsLate()) return ExplainTimeout();
      if (slots_ != nullptr && slots_->is_over()) Leave();
    }
    switch (stage_) {
      case kUnjoined:
        slots_ = caller_->current()->Get();
        if (slots_ == nullptr) return Next::kStep;
        turn_.is_awaited = false;
        slots_->Enter(turn_);
        stage_ = kInLine;
        break;
      case kInLine:
        turn_.is_awaited = true;
        if (turn_.slot == nullptr) return Next::kWait;
        turn_.is_awaited = false;
        stage_ = kAdmitted;
        break;
      case kFilled:
        Submit();
        return Next::kWait;
      case kSubmitted:
        return Next::kWait;
      default:
        if (!IsQuick()) return Next::kStep;
        RETURN_IF_ERROR(StepOrRecover());
    }
  }
}

void OutgoingCall::Submit() {
  ring::CallSlot& shared = *slot().shared;
  shared.arrival.Store(arrival_);
  shared.deadline.Store(arrival_ + timeout_);
  turn_.is_awaited = true;
  ring::Submit(slots_->membership().page(), shared, manifest_.signature(),
               /*is_suspect=*/deaths_ == kMostDeaths - 1);
  stage_ = kSubmitted;
}

absl::Status OutgoingCall::Collect() {
  const CallState state = slot().shared->Load();
  if (state.phase == CallState::kAnswered) stage_ = kAnswered;
  if (state.phase != CallState::kLost) return absl::OkStatus();
  ring::Withdraw(*slot().shared);
  slots_->DropBuffers(slot());
  stage_ = kAdmitted;
  if (++deaths_ < kMostDeaths) return absl::OkStatus();
  slots_->membership().page().calls.Increment();
  slots_->membership().page().failures.Increment();
  return RemoteFailure(absl::StrCat(kMostDeaths, " replicas have died with this call in hand, the",
                                    " last with no other, so it is not sent again"));
}

bool OutgoingCall::IsQuick() const {
  const CallBuffers& buffers = slot().buffers;
  if (stage_ == kAdmitted) {
    return !written_.pending() && !manifest_.device(ring::kGpuSide).is_gpu() &&
           manifest_.bytes() <= kMostQuickBytes && manifest_.Fits(buffers, ring::kHostSide);
  }
  return !manifest_.reply_device().is_gpu() &&
         IdOf(buffers[ring::kHostSide]) == slot().shared->buffers[ring::kHostSide].Load() &&
         buffers[ring::kHostSide]->nbytes() <= 2 * kMostQuickBytes;
}

absl::Status OutgoingCall::StepOrRecover() {
  absl::Status status = stage_ == kUnjoined   ? caller_->Join(interruption_)
                        : stage_ == kAdmitted ? Fill()
                                              : Read();
  obstacle_ = absl::IsDeadlineExceeded(status) ? status : absl::OkStatus();
  if (!obstacle_.ok()) return IsLate() ? ExplainTimeout() : absl::OkStatus();
  if (!absl::IsUnavailable(status) || slots_ == nullptr ||
      slots_->membership().connection().IsAliveNow()) {
    return status;
  }
  caller_->current()->Forget(slots_);
  Leave();
  return absl::OkStatus();
}

absl::Status OutgoingCall::AwaitFence(const Fence& fence) const {
  ASSIGN_OR_RETURN(const bool has_ended, WaitUntil([&] { return fence.HasEnded(); }, kGpuBackoff,
                                                   interruption_, interruption_.time_left()));
  return has_ended ? absl::OkStatus()
                   : absl::DeadlineExceededError("this process's GPU work has not ended");
}

absl::Status OutgoingCall::CopyRequest(absl::Span<const kernels::Pair> pairs) {
  const Device gpu = manifest_.device(ring::kGpuSide);
  const auto is_there = [gpu](const kernels::Pair& pair) { return pair.src.device == gpu; };
  // A kernel's first launch blocks until the GPU is idle, whatever the timeout.
  if (timeout_ != absl::InfiniteDuration() || manifest_.bytes(ring::kGpuSide) == 0 ||
      !written_.is_on_streams() || !std::ranges::all_of(pairs, is_there)) {
    RETURN_IF_ERROR(AwaitFence(written_));
    return kernels::CopyMany(pairs);
  }
  // During each wait the GPU goes to another process, and takes 145 us to come back. So the copies
  // are queued behind the work.
  const absl::Status status = [&] {
    RETURN_IF_ERROR(written_.Precede(gpu, /*stream=*/0));
    for (const auto& [src, dst] : pairs) RETURN_IF_ERROR(kernels::CopyOnStream(src, dst, {}, 0));
    ASSIGN_OR_RETURN(const Fence copied, Fence::Mark(gpu, {}));
    return AwaitFence(copied);
  }();
  if (!status.ok()) {  // They may still run, so the buffer is released after them.
    OwnerOf(*slot().buffers[ring::kGpuSide])->exposed = true;
    slots_->DropBuffers(slot());
  }
  return status;
}

absl::Status OutgoingCall::Fill() {
  CallBuffers& buffers = slot().buffers;
  for (const ring::Side side : {ring::kHostSide, ring::kGpuSide}) {
    if (manifest_.Fits(buffers, side)) continue;
    buffers[side].reset();  // There may be no room for both.
    slots_->PublishBuffers(slot());
    ASSIGN_OR_RETURN(buffers[side], slots_->membership().Allocate(manifest_, side, interruption_));
    slots_->PublishBuffers(slot());
  }
  std::vector<kernels::Pair> pairs;
  manifest_.Write(request_, buffers, pairs);
  RETURN_IF_ERROR(CopyRequest(pairs));
  stage_ = kFilled;
  return absl::OkStatus();
}

absl::Status OutgoingCall::Read() {
  const Membership& membership = slots_->membership();
  CallBuffers& buffers = slot().buffers;
  for (const ring::Side side : {ring::kHostSide, ring::kGpuSide}) {
    const uint64_t id = slot().shared->buffers[side].Load();
    if (id == IdOf(buffers[side])) continue;
    absl::StatusOr<SharedBuffer> larger = membership.Open(id, interruption_);
    if (absl::IsNotFound(larger.status())) {  // It has gone with the replica that made it.
      Leave();
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(buffers[side], std::move(larger));
  }
  ASSIGN_OR_RETURN(const Manifest manifest, Manifest::Read(*buffers[ring::kHostSide]));
  RETURN_IF_ERROR(
      Annotate("the reply", membership.CheckKind(manifest.kind(), caller_->target_.pickles)));
  const bool stays = uploads_small_reply_ && manifest.bytes() < Manifest::kLeastBytesOnGpu;
  const Device device = stays ? Device::Cpu() : manifest_.reply_device();
  ASSIGN_OR_RETURN(std::vector<Message> replies,
                   Manifest::Gather({{&manifest, &buffers}}, /*stacks=*/false, device));
  // CUDA does not promise that a dead daemon's memory keeps its values.
  const bool has_used_gpu = manifest_.bytes(ring::kGpuSide) + manifest.bytes(ring::kGpuSide) > 0;
  if (has_used_gpu && !membership.connection().IsAliveNow()) return DaemonGone();
  Leave();
  stage_ = kDone;
  reply_ = std::move(replies.front());
  return reply_.kind == Message::kError ? RemoteFailure(reply_.text.bytes) : absl::OkStatus();
}

absl::Status OutgoingCall::Await() {
  const bool is_in_line = stage_ == kInLine;
  const ring::Word& arrivals = slots_->membership().page().arrivals;
  const uint64_t earlier = arrivals.Load();
  BellPause sleeper(is_in_line ? turn_.admitted : slot().shared->settled,
                    caller_->next_spin_.load(std::memory_order_relaxed));
  const auto is_ready = [&] {
    return slots_->is_over() ||
           (is_in_line ? turn_.slot != nullptr : slot().shared->Load().is_settled());
  };
  const auto pause = [&](const WaitState& state) { sleeper.Pause(state); };
  RETURN_IF_ERROR(WaitUntil(is_ready, pause, interruption_, interruption_.time_left()).status());
  // A sleeper in a virtual machine takes 100 us to wake. Among several callers that costs no rate,
  // since the replica serves others meanwhile. A name's only caller spins for a quick function.
  constexpr std::chrono::nanoseconds kSpinAlone = std::chrono::milliseconds(1);
  const bool spins = arrivals.Load() == earlier && sleeper.waited() < kSpinAlone;
  caller_->next_spin_.store(spins ? kSpinAlone : sleeper.NextSpin(), std::memory_order_relaxed);
  return absl::OkStatus();
}

absl::Status OutgoingCall::ExplainTimeout() const {
  absl::string_view why = "it was not sent";
  if (!obstacle_.ok()) {
    why = obstacle_.message();
  } else if (slots_ != nullptr && slots_->membership().page().replicas.Load() == 0) {
    why = "no process serves that name";
  } else if (stage_ == kSubmitted && slot().shared->Load().phase == CallState::kTaken) {
    why = "a replica still has it in hand";
  } else if (stage_ == kSubmitted || stage_ == kInLine) {
    why = "the replicas are busy with other calls";
  }
  return absl::DeadlineExceededError(absl::StrCat("no reply ", Within(timeout_), ": ", why));
}

}  // namespace bufsrv::internal
