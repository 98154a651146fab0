#include "client/cpp/call/replica.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "client/cpp/call/inbox.h"
#include "client/cpp/runtime/fence.h"

namespace bufsrv::internal {
namespace {

constexpr char kAboutLists[] = ". (If it takes and returns lists, serve with stack=False.)";

// Returns each call's row of a stacked result.
absl::StatusOr<std::vector<Message>> Split(const Message& result, int64_t calls) {
  std::vector<Message> rows(calls, {result.kind, {}, result.text});
  for (const auto& [key, array] : result.arrays) {
    if (array.shape().empty() || array.shape()[0] != calls) {
      return Invalid(
          "the function has returned an array of shape ", FormatDims(array.shape()), " for ", calls,
          " call; in a stacked result, each array's first axis must have a row for each call",
          kAboutLists);
    }
    for (int64_t row = 0; row < calls; ++row) {
      ASSIGN_OR_RETURN(Array view, array.Index({row}));
      rows[row].arrays.emplace_back(key, std::move(view));
    }
  }
  return rows;
}

// Serves a name in one run of the daemon.
class Replica {
 public:
  Replica(std::unique_ptr<Membership> membership, const Target& target, const ServeOptions& options,
          bool stacks, const Handler& handler)
      : inbox_(std::move(membership), target, options.max_batch.value_or(1), stacks),
        target_(target),
        options_(options),
        stacks_(stacks),
        handler_(handler) {}

  // Returns OK if the client is closed, or the daemon has gone.
  absl::Status Run() {
    absl::Status status;
    while (status.ok() && !*target_.closed) status = ServeBatch();
    // Only a closed client's wait is InvalidArgument.
    if (*target_.closed && absl::IsInvalidArgument(status)) status = absl::OkStatus();
    if (status.ok() || absl::IsCancelled(status)) inbox_.GiveBackAll();
    const bool is_alive = inbox_.membership().connection().IsAliveNow();
    return absl::IsUnavailable(status) && !is_alive ? absl::OkStatus() : status;
  }

 private:
  struct Batch {
    std::vector<TakenCall> calls;
    std::optional<absl::StatusOr<std::vector<Message>>> requests = {};  // once they are gathered
  };

  absl::Status ServeBatch() {
    Batch batch = std::exchange(next_, {});
    if (batch.calls.empty()) {
      RETURN_IF_ERROR(StandBackIfBroken());
      ASSIGN_OR_RETURN(batch.calls, inbox_.Take(options_.max_wait));
    }
    ASSIGN_OR_RETURN(const bool is_answered, TryTogether(batch));
    if (is_answered) return absl::OkStatus();
    batch.requests.reset();
    for (TakenCall& call : batch.calls) {
      Batch single;
      single.calls.push_back(std::move(call));
      RETURN_IF_ERROR(TryTogether(single).status());
    }
    return absl::OkStatus();
  }

  // A replica that fails at once is always the first to be free, and would fail nearly every call.
  // So it pauses if it goes on failing while others succeed.
  absl::Status StandBackIfBroken() {
    constexpr int64_t kMostFailures = 8;
    if (failures_in_a_row_ == 0) return absl::OkStatus();
    const ring::ServicePage& page = inbox_.membership().page();
    const uint64_t successes = page.calls.Load() - page.failures.Load();
    if (failures_in_a_row_ == 1) successes_ = successes;
    if (failures_in_a_row_ < kMostFailures || std::exchange(successes_, successes) == successes) {
      return absl::OkStatus();
    }
    absl::SleepFor(absl::Milliseconds(100));
    return target_.interruption().Check();
  }

  // Runs the function once, and answers the calls. Returns false, and answers none, if it has
  // failed for a batch of several.
  absl::StatusOr<bool> TryTogether(Batch& batch) {
    do {
      if (batch.calls.empty()) return true;
      if (!batch.requests) Gather(batch);
      if (inbox_.GiveBackStale(batch.calls)) batch.requests.reset();
    } while (!batch.requests);

    ASSIGN_OR_RETURN(Results results, Call(*batch.requests, batch.calls.size()));
    absl::StatusOr<std::vector<Message>> replies =
        ToReplies(std::move(results), batch.calls.size());
    const absl::StatusOr<Fence> finished = Fence::Mark(Device::Cpu(), {});
    if (finished.ok()) {
      if (finished->pending() && replies.ok()) RETURN_IF_ERROR(Prefetch(batch));
      RETURN_IF_ERROR(Await(*finished));
    } else {
      replies = finished.status();
    }
    const auto is_error = [](const Message& reply) { return reply.kind == Message::kError; };
    // The function may have failed because its client is closed, so another replica gets the calls.
    if (*target_.closed && (!replies.ok() || std::ranges::any_of(*replies, is_error))) return true;
    if (!replies.ok()) {
      if (batch.calls.size() > 1) return false;
      replies = std::vector{Message::Error(replies.status())};
    }
    RETURN_IF_ERROR(inbox_.Answer(absl::MakeSpan(batch.calls), absl::MakeSpan(*replies)));
    failures_in_a_row_ = std::ranges::all_of(*replies, is_error) ? failures_in_a_row_ + 1 : 0;
    return true;
  }

  void Gather(Batch& batch, bool is_gpu_busy = false) const {
    std::vector<Manifest::Source> sources;
    sources.reserve(batch.calls.size());
    for (const TakenCall& call : batch.calls) {
      sources.push_back({call.request.get(), &call.buffers});
    }
    batch.requests = Annotate("the replica cannot take the request",
                              Manifest::Gather(sources, stacks_, options_.device, is_gpu_busy));
  }

  absl::StatusOr<Results> Call(const absl::StatusOr<std::vector<Message>>& requests,
                               size_t calls) const {
    if (!requests.ok()) return Message::Error(requests.status());
    ring::ServicePage& page = inbox_.membership().page();
    page.batches.Increment();
    page.batched.Increment(calls);
    absl::StatusOr<Results> results = handler_(*requests, calls);
    if (!inbox_.membership().connection().is_inherited()) return results;
    return absl::FailedPreconditionError("the function has forked, and only the parent serves");
  }

  // Returns a reply for each call, or the failure of them all.
  absl::StatusOr<std::vector<Message>> ToReplies(Results results, size_t calls) const {
    if (auto* const each = std::get_if<std::vector<Message>>(&results)) {
      if (each->size() == calls) return std::move(*each);
      return Invalid("the function has returned a list of ", each->size(), " for ", calls,
                     " call; it must have a reply for each call", stacks_ ? kAboutLists : "");
    }
    auto& whole = std::get<Message>(results);
    if (whole.kind == Message::kError) return absl::UnknownError(whole.text.bytes);
    if (stacks_) return Split(whole, static_cast<int64_t>(calls));
    std::vector<Message> only;
    only.push_back(std::move(whole));
    return only;
  }

  // Gathers the next batch while the GPU works on this one. A smaller batch than a full one is left
  // to grow meanwhile.
  absl::Status Prefetch(const Batch& running) {
    if (!next_.calls.empty() || running.calls.front().state.is_suspect) return absl::OkStatus();
    ASSIGN_OR_RETURN(next_.calls, inbox_.TakeIfFull());
    if (!next_.calls.empty()) Gather(next_, /*is_gpu_busy=*/true);
    return absl::OkStatus();
  }

  // Fails if the function's GPU work has. It spins for longer than Fence::Wait(), since the GPU is
  // idle from the end of that work until the next batch.
  static absl::Status Await(const Fence& fence) {
    constexpr Backoff kBackoff = {.spin = std::chrono::milliseconds(100),
                                  .longest = std::chrono::milliseconds(1)};
    return WaitUntil([&] { return fence.HasEnded(); }, kBackoff, Interruption()).status();
  }

  Inbox inbox_;
  const Target& target_;
  const ServeOptions& options_;
  const bool stacks_;
  const Handler& handler_;
  Batch next_;
  int64_t failures_in_a_row_ = 0;  // runs of the function that have failed all their calls
  uint64_t successes_ = 0;         // of all replicas, when this one last looked
};

absl::Status CheckOptions(const ServeOptions& options) {
  if (options.max_batch.value_or(1) < 1) {
    return Invalid("max_batch is ", options.max_batch.value_or(0), "; it must be at least 1");
  }
  if (options.max_wait < absl::ZeroDuration() || options.max_wait == absl::InfiniteDuration()) {
    return Invalid("max_wait must be a finite number of seconds, from 0 up");
  }
  if (!options.max_batch && options.max_wait > absl::ZeroDuration()) {
    return Invalid("max_wait needs a max_batch");
  }
  return DeviceToWire(options.device.value_or(Device::Cpu())).status();
}

}  // namespace

absl::Status Serve(const Target& target, const ServeOptions& options, bool stacks,
                   const Handler& handler) {
  RETURN_IF_ERROR(CheckName(target.name));
  RETURN_IF_ERROR(CheckOptions(options));
  RETURN_IF_ERROR(target.interruption().Check());
  while (!*target.closed) {
    auto membership = Membership::Join(target, /*is_replica=*/true, target.interruption());
    if (absl::IsDeadlineExceeded(membership.status()) || *target.closed) continue;
    RETURN_IF_ERROR(membership.status());
    RETURN_IF_ERROR(
        Replica(*std::move(membership), target, options, stacks && options.max_batch, handler)
            .Run());
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::internal
