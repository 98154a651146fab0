#include "server/serve.h"

#include <fcntl.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <poll.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <array>
#include <csignal>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/wire.h"
#include "server/get_calls.h"
#include "server/health.h"
#include "server/runtime_folder.h"
#include "server/service.h"
#include "server/session_server.h"

namespace bufsrv::server {
namespace {

// Goes on in a child, in a session of its own. The parent exits when the child writes to the
// returned pipe, or fails if the child ends first.
absl::StatusOr<Fd> Detach() {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError(errno, "pipe");
  const Fd reading(ends[0]);
  Fd writing(ends[1]);
  const pid_t child = fork();
  if (child < 0) return SystemError(errno, "fork");
  if (child > 0) {
    writing = Fd();
    char ready = 0;
    _exit(read(reading.get(), &ready, 1) == 1 ? 0 : 1);
  }
  const Fd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  if (setsid() < 0 || chdir("/") != 0 || dup2(nothing.get(), STDIN_FILENO) < 0) {
    return SystemError(errno, "detaching");
  }
  return writing;
}

// Tells whoever started us that we are ready, and lets go of their output.
absl::Status ReportReady(const Address& address, const Fd& starter) {
  constexpr absl::string_view kReady = "ready\n";
  const Fd log(open(address.log_file().c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC,
                    S_IRUSR | S_IWUSR));
  if (!log.valid() || dup2(log.get(), STDOUT_FILENO) < 0 || dup2(log.get(), STDERR_FILENO) < 0 ||
      (write(starter.get(), kReady.data(), kReady.size()) < 0 && errno != EPIPE)) {
    return SystemError(errno, "opening the log");
  }
  return absl::OkStatus();
}

// Returns the signals that stop the daemon, as a descriptor.
Fd PrepareProcess() {
  umask(S_IRWXG | S_IRWXO);  // so that the sockets are private, whatever the folder's mode
  // Each host allocation takes a descriptor, and each client two.
  if (rlimit files = {}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  spdlog::set_default_logger(spdlog::stderr_logger_mt("bufsrv"));

  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGPIPE}) sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  sigdelset(&signals, SIGPIPE);
  return Fd(signalfd(-1, &signals, SFD_CLOEXEC));
}

// Returns why the daemon should stop.
const char* AwaitStop(const Fd& signals, const ServeOptions& options, Store& store) {
  std::array<pollfd, 2> fds = {
      {{signals.get(), POLLIN, 0}, {options.supervised ? STDIN_FILENO : -1, POLLIN, 0}}};
  const absl::Duration period =
      std::clamp(options.idle_exit / 10, absl::Milliseconds(1), absl::Hours(24));
  absl::Time busy_at = absl::Now();
  for (uint64_t newest = 0;;) {
    poll(fds.data(), fds.size(), static_cast<int>(absl::ToInt64Milliseconds(period)));
    if (fds[0].revents != 0) return "asked to";
    if (char byte = 0; fds[1].revents != 0 && read(STDIN_FILENO, &byte, 1) <= 0) {
      return "standard input has closed";
    }
    const uint64_t before = std::exchange(newest, store.holds().newest_session());
    if (before != newest || store.holds().session_count() > 0 || !store.allocator().empty()) {
      busy_at = absl::Now();
    }
    if (absl::Now() - busy_at >= options.idle_exit) return "idle";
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

absl::Status Serve(const Address& address, ServeOptions options) {
  // Never closed: `bufsrv stop` takes the lock's release to mean that the process has gone.
  static Fd* const lock = new Fd;
  ASSIGN_OR_RETURN(*lock, ClaimFolder(address));
  Fd starter(options.supervised ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : -1);
  if (options.detach) {
    ASSIGN_OR_RETURN(starter, Detach());
  }
  const Fd signals = PrepareProcess();

  options.store.counter_file = lock->get();
  options.store.on_gpu_failure = [](const absl::Status& status) {
    spdlog::critical("exiting, because a CUDA context has failed: {}", status.ToString());
    _exit(1);
  };
  Store store(options.store);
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

  // Last, because clients take this socket to mean that the daemon is ready.
  absl::Status status = sessions.Start(address);
  if (status.ok() && starter.valid()) status = ReportReady(address, std::exchange(starter, Fd()));
  if (status.ok()) {
    spdlog::info("bufsrv {} serves {} as pid {}", BUFSRV_VERSION, Printable(address.folder()),
                 getpid());
    spdlog::info("stopping: {}", AwaitStop(signals, options, store));
  }
  RemoveSockets(address);
  // Long enough for replies that are on their way. Then every waiting call is cancelled.
  server->Shutdown(absl::ToChronoTime(absl::Now() + absl::Milliseconds(50)));
  return status;
}

}  // namespace bufsrv::server
