#include "client/cpp/channel/ending.h"

#include <atomic>
#include <exception>
#include <utility>
#include <vector>

#include "client/cpp/runtime/completion_queue.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {
namespace {

struct PendingGates {
  std::atomic<int64_t> count = 0;
};

using Undecided = std::pair<Dropped, std::function<void(bool)>>;

struct Verdict {
  std::atomic<bool> exit_failed = false;
  std::atomic<bool> exit_is_signalled = false;
  Mutex mutex;
  bool is_final ABSL_GUARDED_BY(mutex) = false;
  std::vector<Undecided> undecided ABSL_GUARDED_BY(mutex);
};

Verdict& verdict() { return OnePerProcess<Verdict>(); }

void Settle(const Undecided& undecided, bool failed) {
  const auto& [what, settle] = undecided;
  settle(failed || (what == Dropped::kFrame && verdict().exit_is_signalled));
}

}  // namespace

void CountPendingGates(int change) { OnePerProcess<PendingGates>().count += change; }

void AwaitPendingGates(absl::Duration limit) {
  CompletionQueue::Get().deferred().Retry();
  const std::atomic<int64_t>& pending_gates = OnePerProcess<PendingGates>().count;
  const auto all_open = [&] {
    if (pending_gates > 0) CompletionQueue::Get().PollAll();
    return pending_gates == 0;
  };
  WaitUntil(all_open, kGpuBackoff, Interruption(), limit).IgnoreError();
}

Outcome JudgeDrop(Dropped what, int exceptions) {
  if (std::uncaught_exceptions() > exceptions || verdict().exit_failed) return Outcome::kFailed;
  return hooks().outcome(what);
}

void AwaitVerdict(Dropped what, std::function<void(bool failed)> settle) {
  Verdict& state = verdict();
  {
    MutexLock lock(&state.mutex);
    if (!state.is_final) {
      state.undecided.emplace_back(what, std::move(settle));
      return;
    }
  }
  Settle({what, std::move(settle)}, state.exit_failed);
}

void GiveVerdict(bool failed, bool is_final) {
  Verdict& state = verdict();
  state.mutex.Lock();
  if (is_final) {
    state.exit_failed = failed;
    state.is_final = true;
  }
  const std::vector<Undecided> undecided = std::exchange(state.undecided, {});
  state.mutex.Unlock();
  for (const Undecided& each : undecided) Settle(each, failed);
}

void SetExitIsSignalled(bool signalled) { verdict().exit_is_signalled = signalled; }

}  // namespace bufsrv::internal
