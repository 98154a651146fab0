#include "client/cpp/channel/open_endpoints.h"

#include "absl/time/clock.h"
#include "client/cpp/channel/own_board.h"
#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {

OpenEndpoints& OpenEndpoints::Get() { return OnePerProcess<OpenEndpoints>(); }

absl::Status OpenEndpoints::Add(const std::shared_ptr<Endpoint>& endpoint) {
  MutexLock lock(&mutex_);
  if (!has_thread_) RETURN_IF_ERROR(StartThread([this] { Run(); }));
  has_thread_ = true;
  endpoints_.push_back(endpoint);
  added_.Signal();
  return absl::OkStatus();
}

std::vector<std::shared_ptr<Endpoint>> OpenEndpoints::List() {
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

absl::Status OpenEndpoints::Close(const Session& session, std::optional<bool> failed) {
  // Every endpoint ends before any detaches. Otherwise a waiting recv could report the end of a
  // writer's stream, and not that its own reader is closed.
  std::vector<std::shared_ptr<DetachGuard>> ended;
  for (const std::shared_ptr<Endpoint>& endpoint : List()) {
    if (!endpoint->Uses(session)) continue;
    CompletionQueue::Get().deferred().Retry();
    ended.push_back(endpoint->End(endpoint->ReasonToClose(failed)));
  }
  // After Ctrl-C the rest are dropped, and so detach without a wait.
  for (std::shared_ptr<DetachGuard>& guard : ended) {
    RETURN_IF_ERROR(Endpoint::Detach(std::move(guard), absl::InfiniteFuture()));
  }
  return absl::OkStatus();
}

void OpenEndpoints::Fail(const absl::Status& why) {
  for (const std::shared_ptr<Endpoint>& endpoint : List()) endpoint->Fail(why);
}

void OpenEndpoints::Run() {
  // Each endpoint costs a cache miss, so hundreds of them are pruned only every few rounds.
  size_t rounds_to_skip = 0;
  const auto tend = [&] {
    if (const absl::Status status = OwnBoard::Get().CheckGpus(); !status.ok()) Fail(status);
    if (rounds_to_skip-- > 0) return;
    const std::vector<std::shared_ptr<Endpoint>> endpoints = List();
    for (const std::shared_ptr<Endpoint>& endpoint : endpoints) endpoint->PruneIfChanged();
    rounds_to_skip = std::min<size_t>(endpoints.size() / 128, 7);
  };
  do {
    {
      MutexLock lock(&mutex_);
      while (endpoints_.empty()) added_.Wait(&mutex_);
    }
    absl::SleepFor(absl::Milliseconds(40));
  } while (UnlessExiting(tend));
}

}  // namespace bufsrv::internal
