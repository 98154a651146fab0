#include "client/cpp/session/call.h"

#include "common/util/trace.h"
#include "common/wire/rpc.h"

namespace bufsrv::internal {

Call::~Call() {
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }
}

bool Call::Await() {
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
  if (ended_by_.ok()) ended_by_ = WaitUntil(look, pause, interruption_).status();
  if (!ended_by_.ok()) context.TryCancel();
  if (!came) queue.Next(&tag, &ok);
  return ok;
}

absl::Status Call::Outcome() const {
  RETURN_IF_ERROR(ended_by_);
  // gRPC may have reached the daemon's next run, whose refusal would only mislead.
  return status.ok() || connection_.IsAliveNow() ? FromGrpc(status) : DaemonGone();
}

}  // namespace bufsrv::internal
