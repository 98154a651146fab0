#include "client/cpp/buffer/live_holds.h"

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"
#include "common/memory/cuda_driver.h"

namespace bufsrv::internal {

LiveHolds& LiveHolds::Get() { return OnePerProcess<LiveHolds>(); }

void LiveHolds::Add(const Owner& hold, Connection& connection, uint64_t request) {
  MutexLock lock(&mutex_);
  if (!std::exchange(has_exit_task_, true)) {
    AddExitTask({[] { Get().NoteWhoMayWrite(); }, [] { Get().ReportUntouched(); }});
  }
  holds_.try_emplace(&hold, &connection, request);
}

void LiveHolds::Remove(const Owner& hold) {
  MutexLock lock(&mutex_);
  holds_.erase(&hold);
}

void LiveHolds::NoteWhoMayWrite() {
  MutexLock lock(&mutex_);
  only_threads_write_ = !holds_.empty() && gpu::NeverStarted();
}

void LiveHolds::ReportUntouched() {
  MutexLock lock(&mutex_);
  for (const auto& [hold, place] : holds_) {
    if (hold->IsWithAChild()) continue;
    if (!only_threads_write_ && (hold->exposed || hold->used_by_library)) continue;
    const auto& [connection, request] = place;
    v1::SessionMessage message;
    message.set_untouched(request);
    connection->Send(message);
  }
}

}  // namespace bufsrv::internal
