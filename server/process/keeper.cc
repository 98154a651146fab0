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
#include <filesystem>
#include <memory>
#include <vector>

#include "common/util/status.h"
#include "common/util/text.h"
#include "common/wire/envelope.h"
#include "server/memory/counter.h"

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
void RefuseWaiting(int listener) {
  for (bool may_be_more = true; may_be_more;) {
    std::vector<Fd> waiting;
    for (int fd = 0; (fd = accept(listener, nullptr, nullptr)) >= 0;) waiting.emplace_back(fd);
    may_be_more = errno == EMFILE && !waiting.empty();
  }
}

absl::StatusOr<std::array<Fd, 2>> MakePair(int type) {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError(errno, "socketpair");
  }
  return std::array{Fd(ends[0]), Fd(ends[1])};
}

}  // namespace

absl::Status Keeper::Run() {
  absl::Status status = RunChildren();
  folder_.Vacate();
  // After a failure, the log stays for the user to read. An orphan's folder has no log.
  if (status.ok() || is_orphan()) folder_.RemoveIfTemporary();
  return status;
}

absl::Status Keeper::RunChildren() {
  RETURN_IF_ERROR(folder_.Listen(options_.group));
  // A full disk is a reason not to start. Once the daemon has data, it serves on regardless.
  RETURN_IF_ERROR(Annotate(QuotePath(home_.folder()), Counter::CheckFile(counter_file_.get())));
  RETURN_IF_ERROR(Annotate(QuotePath(home_.folder()), folder_.WritePid(getpid())));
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
    // The keeper retries for ever, to keep the durable names. Clients get an error meanwhile.
    for (const Fd& listener : folder_.listeners()) RefuseWaiting(listener.get());
    Await(-1, pause);
    if (stopping_) return absl::OkStatus();
    pause = std::min(2 * pause, absl::Seconds(2));
  }
}

absl::Status Keeper::RunChild(bool& ready) {
  ASSIGN_OR_RETURN(auto notes, MakePair(SOCK_STREAM));
  ASSIGN_OR_RETURN(auto moves, MakePair(SOCK_SEQPACKET | SOCK_NONBLOCK));
  const pid_t keeper = getpid();
  child_ = fork();
  if (child_ < 0) return SystemError(errno, "fork");
  if (child_ == 0) {
    notes[0] = Fd();
    moves[0] = Fd();
    BeChild(keeper, std::move(notes[1]), std::move(moves[1]));
  }
  notes[1] = Fd();
  moves[1] = Fd();
  moves_ = std::move(moves[0]);
  folder_.WritePid(child_).IgnoreError();
  absl::Status status = HandleNotes(KeeperSocket(std::move(notes[0])), ready);
  moves_ = Fd();
  status.Update(Reap(child_));
  return status;
}

void Keeper::BeChild(pid_t keeper, Fd socket, Fd moves) {
  // The folder's lock ends with the keeper, so the serving process must end then too.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != keeper) _exit(1);
  KeeperSocket to_keeper(std::move(socket));
  Inheritance inheritance = {
      to_keeper,        std::move(names_), std::move(counter_file_), std::move(folder_.listeners()),
      std::move(moves), is_orphan()};
  std::destroy_at(&folder_);  // Only the keeper has the lock. This function never returns.
  const absl::Status status = options_.serve(std::move(inheritance));
  if (!status.ok()) {
    keeper::Note note;
    note.set_failed(std::string(status.message()));
    to_keeper.Tell(note).IgnoreError();
  }
  std::exit(status.ok() ? 0 : 1);
}

absl::Status Keeper::HandleNotes(const KeeperSocket& socket, bool& ready) {
  absl::Status status;
  for (bool signalled = false;;) {
    if (stopping_ && !std::exchange(signalled, true)) {
      kill(child_, SIGTERM);
      kill(child_, SIGCONT);
    }
    if (!Await(socket.fd(), absl::Seconds(10))) continue;
    keeper::Note note;
    Fd descriptor;
    if (!socket.Listen(note, descriptor)) return status;
    if (note.has_forget()) names_.erase(note.forget());
    if (note.stopping()) folder_.Vacate();  // so that no client waits for a start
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
  std::array<pollfd, 4> fds = {{{fd, POLLIN, 0},
                                {stopping_ ? -1 : options_.signals, POLLIN, 0},
                                {stopping_ ? -1 : options_.lifeline, POLLIN, 0},
                                {stopping_ ? -1 : folder_.changes(), POLLIN, 0}}};
  poll(fds.data(), fds.size(), static_cast<int>(absl::ToInt64Milliseconds(limit)));
  char byte = 0;
  stopping_ |= fds[1].revents != 0 || (fds[2].revents != 0 && read(fds[2].fd, &byte, 1) <= 0);
  if (!stopping_ && (fds[0].revents == 0 || fds[3].revents != 0)) MoveIfFolderIsLost();
  return fds[0].revents != 0;
}

void Keeper::MoveIfFolderIsLost() {
  if (!folder_.IsLost()) return;
  const absl::StatusOr<Address> moved = MakeTemporaryFolder("orphan");
  const absl::Status status = moved.ok() ? MoveTo(*moved) : moved.status();
  if (status.ok()) {
    spdlog::warn("the folder has been deleted, so the daemon has moved to {}", moved->folder());
    return;
  }
  if (std::error_code ignored; moved.ok()) std::filesystem::remove_all(moved->folder(), ignored);
  spdlog::error("the folder has been deleted, and the daemon cannot move: {}",
                Printable(status.message()));
}

absl::Status Keeper::MoveTo(const Address& moved) {
  RETURN_IF_ERROR(LinkToHome(moved, home_));
  ASSIGN_OR_RETURN(RuntimeFolder fresh, RuntimeFolder::Lock(moved));
  RETURN_IF_ERROR(fresh.Listen(options_.group));
  folder_ = std::move(fresh);
  folder_.WritePid(child_).IgnoreError();
  // If the child has died, the next child inherits the listeners.
  for (const Fd& listener : folder_.listeners()) SendWith(moves_.get(), "+", listener.get());
  return absl::OkStatus();
}

}  // namespace bufsrv::server
