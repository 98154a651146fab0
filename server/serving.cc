#include "server/serving.h"

#include <fcntl.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <poll.h>
#include <spdlog/spdlog.h>

#include <csignal>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/wire.h"
#include "server/durable.h"
#include "server/get_calls.h"
#include "server/health.h"
#include "server/runtime_folder.h"
#include "server/service.h"
#include "server/session_server.h"

namespace bufsrv::server {
namespace {

// Returns why the daemon should stop.
const char* AwaitStop(const Fd& signals, absl::Duration idle_exit, Store& store) {
  pollfd asked = {signals.get(), POLLIN, 0};
  const absl::Duration period = std::clamp(idle_exit / 10, absl::Milliseconds(1), absl::Hours(24));
  absl::Time busy_at = absl::Now();
  for (uint64_t newest = 0;;) {
    if (poll(&asked, 1, static_cast<int>(absl::ToInt64Milliseconds(period))) > 0) return "asked to";
    const uint64_t before = std::exchange(newest, store.holds().newest_session());
    if (before != newest || store.holds().session_count() > 0 || !store.allocator().empty()) {
      busy_at = absl::Now();
    }
    if (absl::Now() - busy_at >= idle_exit) return "idle";
  }
}

void Configure(grpc::ServerBuilder& builder, const Address& address) {
  builder.AddListeningPort(address.grpc_target(), grpc::InsecureServerCredentials());
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // A paused client is not dead, so nothing may depend on its answering a ping.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  // Enough that a steady stream of requests starts no threads.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 8);
}

}  // namespace

absl::Status RunServingProcess(const Address& address, ServeOptions options, Inheritance given) {
  const Fd counter(open(address.lock_file().c_str(), O_RDWR | O_CLOEXEC));
  options.store.counter_file = counter.get();
  options.store.journal = std::bind_front(TellKeeper, std::ref(given.link));
  options.store.on_gpu_failure = [](const absl::Status& status) {
    spdlog::critical("exiting, because a CUDA context has failed: {}", status.ToString());
    _exit(1);
  };
  Store store(options.store);
  RETURN_IF_ERROR(RestoreNames(std::move(given.names), store, given.link));
  SessionServer sessions(store);
  Service service(store, [&] { sessions.CatchUp(); }, [] { kill(getpid(), SIGTERM); });

  // Never undone: shutting the library down can take 10 seconds, and the process is about to exit.
  grpc_init();
  HealthService health;
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder, address);
  builder.RegisterService(&service).RegisterService(&health);
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return Unavailable("cannot listen on ", Quote(address.grpc_socket()));
  const GetCalls gets(service, std::move(queue), store);

  // Last, because clients take their welcome to mean that the daemon is ready.
  absl::Status status = sessions.Start(std::move(given.listener));
  keeper::Note note;
  note.set_ready(true);
  if (status.ok()) status = given.link.Tell(note);
  if (status.ok()) {
    spdlog::info("bufsrv {} serves {} as pid {}", BUFSRV_VERSION, Printable(address.folder()),
                 getpid());
    spdlog::info("stopping: {}", AwaitStop(given.signals, options.idle_exit, store));
    note.set_stopping(true);
    status = given.link.Tell(note);
    RemoveSockets(address);
  }
  // Long enough for replies that are on their way. Then every waiting call is cancelled.
  server->Shutdown(absl::ToChronoTime(absl::Now() + absl::Milliseconds(50)));
  return status;
}

}  // namespace bufsrv::server
