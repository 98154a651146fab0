#include "client/cpp/runtime/completion_queue.h"

#include <algorithm>
#include <chrono>

#include "absl/container/inlined_vector.h"
#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {
namespace {

// Between rounds the thread polls only urgent completions. In a round it polls them all. A long
// backlog spaces the rounds out, so that they take about a twentieth of a core.
constexpr std::chrono::nanoseconds kRoundGap = std::chrono::milliseconds(40);
constexpr std::chrono::nanoseconds kRoundGapForEach = std::chrono::microseconds(40);

class Drop final : public Completion {
 public:
  explicit Drop(std::shared_ptr<void> object) : object_(std::move(object)) {}

 private:
  bool OnPending(const Fence& /*fence*/, Stream /*stream*/) override { return false; }
  void Finish(const absl::Status& /*work*/) override {}

  const std::shared_ptr<void> object_;
};

}  // namespace

void DeferredCompletions::SubmitOrDefer(std::shared_ptr<Completion> completion, Device device,
                                        Stream stream) {
  absl::StatusOr<Fence> fence = Fence::Mark(device, stream);
  if (!fence.ok()) return Keep(std::move(completion));
  CompletionQueue::Get().Submit(completion, *std::move(fence), stream);
}

void DeferredCompletions::DropAfterWork(std::shared_ptr<void> object, Device device,
                                        Stream stream) {
  SubmitOrDefer(std::make_shared<Drop>(std::move(object)), device, stream);
}

void DeferredCompletions::Keep(std::shared_ptr<Completion> completion) {
  MutexLock lock(&mutex_);
  kept_.push_back(std::move(completion));
  has_any_ = true;
}

std::vector<std::shared_ptr<Completion>> DeferredCompletions::TakeAll() {
  MutexLock lock(&mutex_);
  has_any_ = false;
  return std::exchange(kept_, {});
}

void DeferredCompletions::HandOver(DeferredCompletions& heir) {
  for (auto& completion : TakeAll()) heir.Keep(std::move(completion));
}

void DeferredCompletions::RetryAll() {
  if (OnLibraryThread()) return;
  for (auto& completion : TakeAll()) SubmitOrDefer(std::move(completion), Device::Cpu(), {});
}

CompletionQueue& CompletionQueue::Get() { return OnePerProcess<CompletionQueue>(); }

void CompletionQueue::Submit(const std::shared_ptr<Completion>& completion, Fence fence,
                             Stream stream) {
  // No other thread has seen the completion, so `finished_` is not needed.
  if (!fence.pending()) return completion->Finish(fence.failure());
  completion->fence_ = std::move(fence);
  Add(completion, completion->OnPending(completion->fence_, stream));
}

void CompletionQueue::Finish(Completion& completion, const absl::Status& work) {
  std::call_once(completion.finished_, [&] { completion.Finish(work); });
}

void CompletionQueue::Add(std::shared_ptr<Completion> completion, bool is_signalled) {
  absl::InlinedVector<std::shared_ptr<Completion>, 2> ended;
  {
    MutexLock lock(&mutex_);
    // Each call takes out more than it adds, so a steady stream of frames needs no poll.
    while (ended.size() < 2 && !signalled_.empty() && signalled_.begin()->second->IsSignalled()) {
      ended.push_back(std::move(signalled_.begin()->second));
      signalled_.erase(signalled_.begin());
    }
    const bool is_first_urgent = !is_signalled && urgent_.empty();
    if (is_first_urgent) nap_ = {};
    if (is_first_urgent || is_idle_) wake_.Signal();
    (is_signalled ? signalled_ : urgent_).emplace(++added_, std::move(completion));
    // If no thread can start, callers' polls still finish completions, and the next Add() tries
    // again.
    if (!has_thread_) has_thread_ = StartThread([this] { Run(); }).ok();
  }
  for (const std::shared_ptr<Completion>& each : ended) Finish(*each, absl::OkStatus());
}

void CompletionQueue::PollUrgent() {
  // Work mostly ends in order. What this misses, the thread's next round finds.
  constexpr size_t kMostRunning = 17;
  Poll(&CompletionQueue::urgent_, kMostRunning);
}

void CompletionQueue::PollAll() {
  Poll(&CompletionQueue::urgent_, SIZE_MAX);
  Poll(&CompletionQueue::signalled_, SIZE_MAX);
}

// A completion stays in its list until it is finished. So a second thread that polls meanwhile
// finds it too, and cannot overtake it.
void CompletionQueue::Poll(List CompletionQueue::* list, size_t most_running) {
  for (uint64_t number = 0, last = UINT64_MAX; most_running > 0;) {
    std::shared_ptr<Completion> completion;  // destroyed outside the lock
    {
      MutexLock lock(&mutex_);
      last = std::min(last, added_);  // or a steady stream could keep us here
      const auto next = (this->*list).upper_bound(number);
      if (next == (this->*list).end() || next->first > last) return;
      std::tie(number, completion) = *next;
    }
    const absl::StatusOr<bool> ended =
        completion->IsSignalled() ? true : completion->fence_.HasEnded();
    if (!ended.value_or(true)) {
      --most_running;
      continue;
    }
    Finish(*completion, ended.status());
    MutexLock lock(&mutex_);
    (this->*list).erase(number);
  }
}

void CompletionQueue::Run() {
  using Clock = std::chrono::steady_clock;
  Clock::time_point next_round = Clock::now() + kRoundGap;
  const auto poll = [&] {
    if (Clock::now() < next_round) return PollUrgent();
    PollAll();
    MutexLock lock(&mutex_);
    const auto backlog = static_cast<int64_t>(urgent_.size() + signalled_.size());
    next_round = Clock::now() + std::max(kRoundGap, backlog * kRoundGapForEach);
  };
  while (UnlessExiting(poll)) {
    MutexLock lock(&mutex_);
    is_idle_ = urgent_.empty() && signalled_.empty();
    if (is_idle_) {
      wake_.Wait(&mutex_);
    } else if (urgent_.empty()) {
      wake_.WaitWithTimeout(&mutex_, absl::FromChrono(next_round - Clock::now()));
    } else {
      wake_.WaitWithTimeout(&mutex_, nap_.Next());
    }
    is_idle_ = false;
  }
}

}  // namespace bufsrv::internal
