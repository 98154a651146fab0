#include "client/cpp/session/autostart.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/util/fd.h"
#include "common/util/spawning.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::internal {
namespace {

// The daemon serves all of the user's programs, so it must see every GPU. But a process sees a MIG
// instance only by naming it.
std::vector<char*> DaemonEnvironment() {
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!absl::StartsWith(*variable, "CUDA_VISIBLE_DEVICES=") ||
        absl::StrContains(*variable, "MIG-")) {
      variables.push_back(*variable);
    }
  }
  variables.push_back(nullptr);
  return variables;
}

// A daemon that inherited one of this process's pipes would keep the pipe's reader waiting. glibc
// 2.28 has no posix_spawn_file_actions_addclosefrom_np().
void CloseOurDescriptors(posix_spawn_file_actions_t& actions) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    if (int fd = 0; absl::SimpleAtoi(entry.path().filename().native(), &fd) && fd > STDERR_FILENO) {
      posix_spawn_file_actions_addclose(&actions, fd);
    }
  }
}

absl::StatusOr<pid_t> Spawn(std::vector<std::string> words, const Fd& output, const Fd& errors) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  CloseOurDescriptors(actions);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, words[0].c_str(), &actions, nullptr, AsArgv(words).data(),
                                 DaemonEnvironment().data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError(error, "starting " + Quote(words[0]));
  return pid;
}

std::string ReadPrinted(const Fd& memfd) {
  std::string text(std::max<off_t>(lseek(memfd.get(), 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(memfd.get(), text.data(), text.size(), 0), 0));
  return text;
}

std::vector<std::string> DaemonWords(const std::string& program, const Address& address) {
  return {program, "serve", "--detach", "--idle-exit=60", "--address", address.folder()};
}

}  // namespace

absl::StatusOr<std::string> RunCommand(std::vector<std::string> words) {
  // Memfds and not pipes, whose ends a fork on another thread could keep open.
  const Fd output(memfd_create("bufsrv-output", MFD_CLOEXEC));
  const Fd errors(memfd_create("bufsrv-errors", MFD_CLOEXEC));
  if (!output.valid() || !errors.valid()) return SystemError(errno, "memfd_create");
  ASSIGN_OR_RETURN(const pid_t pid, Spawn(std::move(words), output, errors));
  int outcome = 0;  // stays 0 if the program ignores SIGCHLD
  while (waitpid(pid, &outcome, 0) < 0 && errno == EINTR) {
  }
  if (outcome == 0) return ReadPrinted(output);
  const std::string why = ReadPrinted(errors).substr(0, 1024);
  if (why.empty()) return Unavailable("it was killed, or `ulimit -f` let it write nothing");
  return Unavailable(Printable(absl::StripAsciiWhitespace(why)));
}

absl::Status StartDaemon(const std::string& program, const Address& address) {
  return Annotate("the daemon did not start", RunCommand(DaemonWords(program, address)).status());
}

bool WasStartedByLibrary(pid_t daemon, const Address& address) {
  std::ifstream cmdline(absl::StrCat("/proc/", daemon, "/cmdline"));
  std::vector<std::string> words;
  for (std::string word; std::getline(cmdline, word, '\0');) words.push_back(word);
  return !words.empty() && words == DaemonWords(words.front(), address);
}

}  // namespace bufsrv::internal
