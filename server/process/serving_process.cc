#include "server/process/serving_process.h"

#include <poll.h>
#include <spdlog/spdlog.h>

#include <csignal>

#include "common/util/clock.h"
#include "common/util/status.h"
#include "server/process/durable.h"
#include "server/rpc/grpc_transport.h"
#include "server/rpc/listener.h"
#include "server/rpc/metrics.h"
#include "server/rpc/session_transport.h"

namespace bufsrv::server {
namespace {

// Lets clients in, and returns why the daemon should stop.
const char* AcceptUntilStop(std::array<Listener, 2>& listeners, const Inheritance& given,
                            const Fd& signals, absl::Duration idle_exit, Store& store) {
  // Nobody will look for an orphan that stores nothing.
  constexpr absl::Duration kOrphansIdleExit = absl::Seconds(2);
  absl::Time busy_at = MonotonicNow();
  size_t moved = 0;
  for (uint64_t newest = 0;;) {
    if (given.is_orphan || moved > 0) idle_exit = std::min(idle_exit, kOrphansIdleExit);
    const absl::Duration period =
        std::clamp(idle_exit / 10, absl::Milliseconds(1), absl::Hours(24));
    std::array<pollfd, 4> fds = {{{listeners[0].fd(), POLLIN, 0},
                                  {listeners[1].fd(), POLLIN, 0},
                                  {given.moves.get(), POLLIN, 0},
                                  {signals.get(), POLLIN, 0}}};
    poll(fds.data(), fds.size(), static_cast<int>(absl::ToInt64Milliseconds(period)));
    if (fds.back().revents != 0) return "asked to";
    for (size_t index = 0; index < listeners.size(); ++index) {
      if (fds[index].revents != 0) listeners[index].Accept();
    }
    const uint64_t before = std::exchange(newest, store.holds().newest_session());
    if (before != newest || fds[2].revents != 0 || !store.IsIdle()) busy_at = MonotonicNow();
    if (fds[2].revents != 0) listeners[moved++ % listeners.size()].ReplaceFrom(fds[2].fd);
    if (MonotonicNow() - busy_at >= idle_exit) return "idle";
  }
}

}  // namespace

absl::Status RunServingProcess(const Address& address, DaemonOptions options, Inheritance given,
                               const Fd& signals) {
  RETURN_IF_ERROR(ChooseGpus(options));
  options.store.counter_file = given.counter_file.get();
  options.store.journal = std::bind_front(TellKeeper, std::ref(given.keeper));
  options.store.on_gpu_failure = [](const absl::Status& status) {
    spdlog::critical("exiting, because a CUDA context has failed: {}", status.ToString());
    _exit(1);
  };
  Store store(options.store);
  RETURN_IF_ERROR(RestoreNames(std::move(given.names), store, given.keeper));
  v1::SessionMessage::Welcome welcome;
  welcome.set_serves_group(options.group.has_value());
  welcome.set_uses_vmm(options.store.memory.gpu_memory == MemoryKind::kVmm);
  SessionTransport sessions(store, welcome, [] { kill(getpid(), SIGTERM); });
  RETURN_IF_ERROR(sessions.Start());
  GrpcTransport grpc([&](const std::string& method, const CallPtr& call) {
    sessions.HandleMessages();  // so that the call sees the releases that have been sent
    StartMethod(sessions.service(), method, call);
  });
  RETURN_IF_ERROR(grpc.Start());
  std::shared_ptr<void> metrics;
  if (options.metrics_port) {
    ASSIGN_OR_RETURN(metrics, ServeMetrics(*options.metrics_port, store));
  }

  std::array<Listener, 2> listeners = {
      Listener(std::move(given.listeners[0]), options.group,
               std::bind_front(&GrpcTransport::Greet, &grpc), /*reserved=*/16),
      Listener(std::move(given.listeners[1]), options.group,
               std::bind_front(&SessionTransport::Greet, &sessions))};
  keeper::Note note;
  note.set_ready(true);
  absl::Status status = given.keeper.Tell(note);
  if (status.ok()) {
    spdlog::info("bufsrv {} serves {} as pid {}", BUFSRV_VERSION, Printable(address.folder()),
                 getpid());
    spdlog::info("stopping: {}",
                 AcceptUntilStop(listeners, given, signals, options.idle_exit, store));
    note.set_stopping(true);
    status = given.keeper.Tell(note);
  }
  return status;
}

}  // namespace bufsrv::server
