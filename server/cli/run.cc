// `bufsrv run`.
//
// The command is a child in this process's group, so the terminal and job control treat it as if it
// ran alone. The daemon has a session of its own, which the terminal's signals do not reach.
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/util/clock.h"
#include "common/util/fd.h"
#include "common/util/spawning.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "server/cli/commands.h"
#include "server/process/runtime_folder.h"

namespace bufsrv::server {
namespace {

std::string ReadToEnd(const Fd& pipe) {
  std::string text;
  std::array<char, 4096> bytes = {};
  for (ssize_t count = 0; (count = read(pipe.get(), bytes.data(), bytes.size())) > 0;) {
    text.append(bytes.data(), count);
  }
  return text;
}

// Starts `bufsrv serve --supervised`, and returns its keeper's pid.
absl::StatusOr<pid_t> SpawnSupervised(const Address& address, const std::vector<std::string>& flags,
                                      const Fd& input, const Fd& output) {
  std::vector<std::string> words = {OwnExecutable(), "serve", "--supervised", "--address",
                                    address.folder()};
  words.insert(words.end(), flags.begin(), flags.end());
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, words[0].c_str(), &actions, &attributes, AsArgv(words).data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError(error, "starting the daemon");
  return pid;
}

// Reaps a keeper that has been told to stop, and kills it if it takes too long.
void AwaitKeeper(pid_t keeper) {
  const absl::Time deadline = MonotonicNow() + absl::Seconds(30);
  kill(keeper, SIGCONT);
  while (waitpid(keeper, nullptr, WNOHANG) == 0) {
    if (MonotonicNow() > deadline) kill(keeper, SIGKILL);
    absl::SleepFor(absl::Milliseconds(2));
  }
}

// Replaces a forked child with the command. `mask` is the signal mask that the command gets.
[[noreturn]] void BeCommand(std::vector<std::string> words, pid_t parent, const sigset_t& mask) {
  // If `run` is killed the daemon stops, and the command must not go on without it.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(1);
  // main() ignores SIGXFSZ, and the Python script that starts the wheel's program ignores both.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_DFL);
  sigprocmask(SIG_SETMASK, &mask, nullptr);
  execvp(words[0].c_str(), AsArgv(words).data());
  const int error = errno;
  std::cerr << "bufsrv: " << SystemError(error, "cannot run " + QuotePath(words[0])).message()
            << "\n";
  constexpr int kNotExecutable = 126;  // as in a shell
  constexpr int kNoSuchCommand = 127;
  _exit(error == ENOENT ? kNoSuchCommand : kNotExecutable);
}

// Lets a blocked signal stop or end this process.
void RaiseUnblocked(int number) {
  sigset_t one;
  sigemptyset(&one);
  sigaddset(&one, number);
  raise(number);
  sigprocmask(SIG_UNBLOCK, &one, nullptr);
  sigprocmask(SIG_BLOCK, &one, nullptr);
}

// Whether the command needs a signal that this process has received.
bool ShouldForward(const siginfo_t& signal, pid_t command) {
  // A process has sent it. If that is the command, it has signalled its group or its parent.
  if (signal.si_code <= 0) return signal.si_pid != command;
  if (signal.si_signo == SIGCHLD) return false;
  // A terminal signals its whole foreground group, but reports a hangup only to the session leader.
  const bool is_hangup = signal.si_signo == SIGHUP || signal.si_signo == SIGCONT;
  return (is_hangup && getsid(0) == getpid()) || getpgid(command) != getpgrp();
}

// Runs the command, forwards signals to it, and returns its wait status. Signals stay blocked
// afterwards, so that none cuts the cleanup short.
absl::StatusOr<int> RunForwardingSignals(const std::vector<std::string>& words) {
  sigset_t signals;
  sigfillset(&signals);
  // These must stop this process along with a command that uses the terminal from the background.
  for (const int number : {SIGTTIN, SIGTTOU}) sigdelset(&signals, number);
  sigset_t original;
  sigprocmask(SIG_BLOCK, &signals, &original);
  const pid_t parent = getpid();
  const pid_t command = fork();
  if (command < 0) return SystemError(errno, "fork");
  if (command == 0) BeCommand(words, parent, original);
  int outcome = 0;
  while (waitpid(command, &outcome, WNOHANG) == 0) {
    siginfo_t signal = {};
    if (sigwaitinfo(&signals, &signal) < 0) continue;
    if (ShouldForward(signal, command)) kill(command, signal.si_signo);
    if (signal.si_signo == SIGTSTP) RaiseUnblocked(SIGTSTP);  // so that the shell sees the job stop
  }
  return outcome;
}

// Copies the errors in the daemon's log to standard error. The log is about to be removed, and may
// be the only record of a crash that has cost the command its names.
void PrintErrors(const Address& address) {
  std::ifstream log(address.log_file());
  for (std::string line; std::getline(log, line);) {
    if (absl::StrContains(line, "] [error] ") || absl::StrContains(line, "] [critical] ")) {
      std::cerr << line << "\n";
    }
  }
}

// Returns the command's wait status, once the daemon and its folder have gone.
absl::StatusOr<int> RunBesideDaemon(const std::vector<std::string>& flags,
                                    const std::vector<std::string>& command) {
  ASSIGN_OR_RETURN(Pipe lifeline, MakePipe());
  ASSIGN_OR_RETURN(Pipe report, MakePipe());
  ASSIGN_OR_RETURN(const Address address, MakeTemporaryFolder("tmp", FolderOfDaemons()));
  // The daemon removes its folder itself, unless it has failed or was killed.
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(address.folder(), ignored);
  };
  ASSIGN_OR_RETURN(const pid_t keeper,
                   SpawnSupervised(address, flags, lifeline.reading, report.writing));
  const absl::Cleanup stop = [&] {
    lifeline.writing = Fd();
    AwaitKeeper(keeper);
  };
  report.writing = Fd();
  const std::string printed = ReadToEnd(report.reading);
  if (!printed.ends_with("ready\n")) {
    return Unavailable("the daemon did not start: ",
                       absl::StripPrefix(absl::StripAsciiWhitespace(printed), "bufsrv: "));
  }
  setenv("BUFSRV_ADDRESS", address.folder().c_str(), /*replace=*/1);
  absl::StatusOr<int> outcome = RunForwardingSignals(command);
  PrintErrors(address);
  return outcome;
}

}  // namespace

absl::Status RunWithDaemon(const std::vector<std::string>& flags,
                           const std::vector<std::string>& command) {
  std::signal(SIGCHLD, SIG_DFL);  // If our starter ignores it, a child's status would be lost.
  ASSIGN_OR_RETURN(const int outcome, RunBesideDaemon(flags, command));
  if (WIFEXITED(outcome)) _exit(WEXITSTATUS(outcome));
  prctl(PR_SET_DUMPABLE, 0);  // A core dump of this process could replace the command's.
  std::signal(WTERMSIG(outcome), SIG_DFL);
  RaiseUnblocked(WTERMSIG(outcome));
  _exit(128 + WTERMSIG(outcome));  // A container's first process cannot kill itself.
}

}  // namespace bufsrv::server
