#include "server/process/startup.h"

#include <fcntl.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <csignal>

#include "common/util/spawning.h"
#include "common/util/status.h"
#include "server/process/keeper.h"
#include "server/process/runtime_folder.h"
#include "server/process/serving_process.h"

namespace bufsrv::server {
namespace {

// Goes on in a child, in a session of its own. The parent exits when the child writes to the
// returned pipe, or fails if the child ends first.
absl::StatusOr<Fd> Detach() {
  ASSIGN_OR_RETURN(Pipe pipe, MakePipe());
  const pid_t child = fork();
  if (child < 0) return SystemError(errno, "fork");
  if (child > 0) {
    pipe.writing = Fd();
    char ready = 0;
    _exit(read(pipe.reading.get(), &ready, 1) == 1 ? 0 : 1);
  }
  const Fd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  if (setsid() < 0 || chdir("/") != 0 || dup2(nothing.get(), STDIN_FILENO) < 0) {
    return SystemError(errno, "detaching");
  }
  return std::move(pipe.writing);
}

// Redirects standard output and standard error to the log file, which closes those that the
// daemon's starter gave it. `afresh` empties the log first.
absl::Status WriteToLog(const Address& address, bool afresh) {
  const Fd log(open(address.log_file().c_str(),
                    O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (afresh ? O_TRUNC : 0),
                    S_IRUSR | S_IWUSR));
  if (log.valid() && dup2(log.get(), STDOUT_FILENO) >= 0 && dup2(log.get(), STDERR_FILENO) >= 0) {
    return absl::OkStatus();
  }
  return SystemError(errno, "opening the log");
}

absl::Status ReportReady(const Address& address, const Fd& starter) {
  constexpr absl::string_view kReady = "ready\n";
  RETURN_IF_ERROR(WriteToLog(address, /*afresh=*/false));
  if (write(starter.get(), kReady.data(), kReady.size()) >= 0 || errno == EPIPE) {
    return absl::OkStatus();
  }
  return SystemError(errno, "reporting that the daemon is ready");
}

// systemd's protocol is one datagram, to a socket that the environment names.
void NotifySystemd(absl::string_view state) {
  const char* const variable = std::getenv("NOTIFY_SOCKET");
  const absl::string_view path = variable != nullptr ? variable : "";
  sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = {}};
  if (path.empty() || path.size() >= sizeof name.sun_path) return;
  path.copy(name.sun_path, path.size());
  if (path.front() == '@') name.sun_path[0] = '\0';  // an abstract address
  const Fd fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (sendto(fd.get(), state.data(), state.size(), MSG_NOSIGNAL, reinterpret_cast<sockaddr*>(&name),
             offsetof(sockaddr_un, sun_path) + path.size()) < 0) {
    spdlog::warn("{}", std::string(SystemError(errno, "notifying systemd").message()));
  }
}

// Returns the signals that stop the daemon, as a descriptor.
Fd PrepareProcess() {
  umask(S_IRWXG | S_IRWXO);  // so that the sockets are private, whatever the folder's mode
  // Each host or durable allocation takes a descriptor, and so does each client.
  if (rlimit files = {}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  spdlog::set_default_logger(spdlog::stderr_logger_mt("bufsrv"));

  std::signal(SIGCHLD, SIG_DFL);  // If our starter ignores it, a child's status would be lost.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGPIPE}) sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  sigdelset(&signals, SIGPIPE);
  return Fd(signalfd(-1, &signals, SFD_CLOEXEC));
}

}  // namespace

absl::Status RunDaemon(const Address& address, const DaemonOptions& options) {
  ASSIGN_OR_RETURN(RuntimeFolder folder, RuntimeFolder::Lock(address));
  Fd starter(options.supervised ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : -1);
  if (options.detach) {
    ASSIGN_OR_RETURN(starter, Detach());
  }
  const Fd signals = PrepareProcess();
  spdlog::set_level(spdlog::level::from_str(options.log_level));

  const auto serve = [&](Inheritance inheritance) -> absl::Status {
    if (std::exchange(starter, Fd()).valid()) RETURN_IF_ERROR(WriteToLog(address, /*afresh=*/true));
    return RunServingProcess(address, options, std::move(inheritance), signals);
  };
  const auto on_ready = [&] {
    NotifySystemd("READY=1");
    return starter.valid() ? ReportReady(address, std::exchange(starter, Fd())) : absl::OkStatus();
  };
  // Never destroyed: `bufsrv stop` takes the lock's release to mean that the process has gone.
  static auto* const keeper = new Keeper(
      std::move(folder),
      {options.group, signals.get(), options.supervised ? STDIN_FILENO : -1, serve, on_ready});
  return keeper->Run();
}

}  // namespace bufsrv::server
