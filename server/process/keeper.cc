#include "server/process/keeper.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <vector>

#include "common/util/status.h"

namespace bufsrv::server {
namespace {

absl::Status Reap(pid_t child) {
  int outcome = 0;
  while (waitpid(child, &outcome, 0) < 0 && errno == EINTR) {
  }
  if (outcome == 0) return absl::OkStatus();
  return WIFSIGNALED(outcome)
             ? Unavailable("the serving process was killed by signal ", WTERMSIG(outcome))
             : Unavailable("the serving process exited with ", WEXITSTATUS(outcome));
}

// Closes the connections that wait at a listening socket. It takes them all before it closes any,
// so that a client which tries again at once waits for the next start.
void TurnAwayWaiting(int listener) {
  for (bool may_be_more = true; may_be_more;) {
    std::vector<Fd> waiting;
    for (int fd = 0; (fd = accept(listener, nullptr, nullptr)) >= 0;) waiting.emplace_back(fd);
    may_be_more = errno == EMFILE && !waiting.empty();
  }
}

}  // namespace

absl::Status Keeper::Run() {
  constexpr absl::Duration kFirstPause = absl::Milliseconds(50);
  for (absl::Duration pause = kFirstPause;;) {
    bool ready = false;
    absl::Status status = RunChild(ready);
    if (stopping_ || !started_) return status;
    spdlog::error("{}; starting it again, with {} durable names", std::string(status.message()),
                  names_.size());
    if (ready) {
      pause = kFirstPause;
      continue;
    }
    // Giving up would lose the names. But clients must not wait for what may never come.
    for (const int listener : options_.listeners) TurnAwayWaiting(listener);
    Await(-1, pause);
    if (stopping_) return absl::OkStatus();
    pause = std::min(2 * pause, absl::Seconds(2));
  }
}

absl::Status Keeper::RunChild(bool& ready) {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError(errno, "socketpair");
  }
  Fd ours(ends[0]);
  Fd theirs(ends[1]);
  const pid_t keeper = getpid();
  const pid_t child = fork();
  if (child < 0) return SystemError(errno, "fork");
  if (child == 0) {
    ours = Fd();
    BeChild(keeper, std::move(theirs));
  }
  theirs = Fd();
  WritePid(child);
  absl::Status status = Attend(KeeperSocket(std::move(ours)), child, ready);
  status.Update(Reap(child));
  return status;
}

void Keeper::BeChild(pid_t keeper, Fd socket) {
  // The folder's lock goes with the keeper, so we must not serve without it.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != keeper) _exit(1);
  KeeperSocket to_keeper(std::move(socket));
  const absl::Status status = options_.serve(to_keeper, std::move(names_));
  if (!status.ok()) {
    keeper::Note note;
    note.set_failed(std::string(status.message()));
    to_keeper.Tell(note).IgnoreError();
  }
  std::exit(status.ok() ? 0 : 1);
}

absl::Status Keeper::Attend(const KeeperSocket& socket, pid_t child, bool& ready) {
  absl::Status status;
  for (bool told = false;;) {
    if (stopping_ && !std::exchange(told, true)) {
      kill(child, SIGTERM);
      kill(child, SIGCONT);
    }
    if (!Await(socket.fd(), absl::Hours(24))) continue;
    keeper::Note note;
    Fd descriptor;
    if (!socket.Listen(note, descriptor)) return status;
    if (note.has_forget()) names_.erase(note.forget());
    socket.Answer(!note.has_keep() || Keep(std::move(*note.mutable_keep()), std::move(descriptor)));
    if (note.has_failed()) status = Unavailable(note.failed());
    ready |= note.ready();
    if (note.ready() && !std::exchange(started_, true)) status = options_.on_ready();
    stopping_ |= note.stopping() || (ready && !status.ok());
  }
}

bool Keeper::Keep(keeper::Record record, Fd descriptor) {
  if (record.buffer().has_allocation() != descriptor.valid()) return false;
  // The next child inherits every one of these, and needs some of its own to start.
  constexpr rlim_t kSpareDescriptors = 128;
  const std::string name = record.buffer().name();
  if (rlimit files = {}; !names_.contains(name) && getrlimit(RLIMIT_NOFILE, &files) == 0 &&
                         names_.size() + kSpareDescriptors >= files.rlim_cur) {
    return false;
  }
  names_[name] = {std::move(record), std::move(descriptor)};
  return true;
}

bool Keeper::Await(int fd, absl::Duration limit) {
  std::array<pollfd, 3> fds = {{{fd, POLLIN, 0},
                                {stopping_ ? -1 : options_.signals, POLLIN, 0},
                                {stopping_ ? -1 : options_.lifeline, POLLIN, 0}}};
  poll(fds.data(), fds.size(), static_cast<int>(absl::ToInt64Milliseconds(limit)));
  char byte = 0;
  stopping_ |= fds[1].revents != 0 || (fds[2].revents != 0 && read(fds[2].fd, &byte, 1) <= 0);
  return fds[0].revents != 0;
}

void Keeper::WritePid(pid_t child) const {
  const std::string path = options_.address.pid_file();
  const std::string draft = path + ".new";
  if (!(std::ofstream(draft) << child << '\n'
                             << std::flush) ||
      std::rename(draft.c_str(), path.c_str()) != 0) {
    spdlog::warn("cannot write the pid file");
  }
}

}  // namespace bufsrv::server
