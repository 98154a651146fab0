#include "client/cpp/session/pulse.h"

#include <optional>
#include <utility>

#include "common/util/process_id.h"

namespace bufsrv::internal {

Pulse::Reading Pulse::Take(pid_t server, pid_t keeper) {
  // Well above what a loaded machine takes to run the thread that answers.
  constexpr std::chrono::milliseconds kLongestSilence(400);
  // If the pid is of another namespace, the parent will not match.
  const std::optional<ProcessStat> stat = ReadProcessStat(server);
  const bool is_stopped = keeper != 0 && stat && stat->state == 'T' && stat->parent == keeper;
  const auto now = std::chrono::steady_clock::now();
  MutexLock lock(&mutex_);
  const bool needs_ping = !awaits_answer_.exchange(true);
  // One that has just been continued gets its full time.
  if (std::exchange(was_stopped_, is_stopped) || needs_ping) pinged_at_ = now;
  return {is_stopped || now - pinged_at_ > kLongestSilence, needs_ping};
}

}  // namespace bufsrv::internal
