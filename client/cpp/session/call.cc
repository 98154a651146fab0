#include "client/cpp/session/call.h"

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "common/util/trace.h"
#include "common/wire/rpc.h"

namespace bufsrv::internal {

Call::~Call() {
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }
}

absl::StatusOr<bool> Call::Wait() {
  const Trace trace("wait for the daemon");
  void* tag = nullptr;
  bool ok = false;
  bool came = false;
  const auto look = [&]() -> absl::StatusOr<bool> {
    if (came || connection_.alive()) return came;
    return DaemonGone();
  };
  const auto pause = [&](const WaitState& state) {
    const gpr_timespec longest = gpr_time_from_nanos(state.longest.count(), GPR_TIMESPAN);
    came = queue.AsyncNext(&tag, &ok, gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), longest)) !=
           grpc::CompletionQueue::TIMEOUT;
  };
  ended_by_ = connection_.Await(look, pause, interruption_);
  if (came) return ok;
  return ended_by_;
}

bool Call::Await() {
  const absl::StatusOr<bool> came = ended_by_.ok() ? Wait() : ended_by_;
  if (!ended_by_.ok()) context.TryCancel();
  void* tag = nullptr;
  bool ok = came.value_or(false);
  if (!came.ok()) queue.Next(&tag, &ok);
  return ok;
}

absl::Status Call::AwaitWithoutCancelling() { return Wait().status(); }

void KeepUntil(std::function<void()> wait, std::shared_ptr<void> kept) {
  // The thread must have the last share, and drop it while CUDA is there.
  const auto share = std::make_shared<std::shared_ptr<void>>(std::move(kept));
  const auto run = [wait = std::move(wait), share] {
    wait();
    if (!UnlessExiting([&] { share->reset(); })) Abandon(std::move(*share));
  };
  if (!StartThread(run).ok()) run();
}

void Call::Outlast(std::shared_ptr<void> kept) {
  const auto wait = [this] {
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
  };
  KeepUntil(wait, std::move(kept));
}

absl::Status Call::Outcome() const {
  RETURN_IF_ERROR(ended_by_);
  // What gRPC says of a daemon that has died would only mislead.
  return status.ok() || connection_.IsAliveNow() ? FromGrpc(status) : DaemonGone();
}

}  // namespace bufsrv::internal
