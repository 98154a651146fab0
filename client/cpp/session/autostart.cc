#include "client/cpp/session/autostart.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/util/fd.h"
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

// Otherwise whoever waits for one of our pipes to close would wait for the daemon. glibc 2.28 has
// no posix_spawn_file_actions_addclosefrom_np().
void CloseOurDescriptors(posix_spawn_file_actions_t& actions) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    if (int fd = 0; absl::SimpleAtoi(entry.path().filename().native(), &fd) && fd > STDERR_FILENO) {
      posix_spawn_file_actions_addclose(&actions, fd);
    }
  }
}

absl::StatusOr<pid_t> Spawn(std::vector<std::string> words, const Fd& output) {
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  CloseOurDescriptors(actions);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments.data(),
                                 DaemonEnvironment().data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError(error, "starting " + Quote(words[0]));
  return pid;
}

}  // namespace

absl::Status StartDaemon(const std::string& program, const Address& address) {
  // A memfd and not a pipe, whose end a fork on another thread could keep open.
  const Fd output(memfd_create("bufsrv-start", MFD_CLOEXEC));
  if (!output.valid()) return SystemError(errno, "memfd_create");
  ASSIGN_OR_RETURN(const pid_t pid, Spawn({program, "serve", "--detach", "--idle-exit=60",
                                           "--address", address.folder()},
                                          output));
  int outcome = 0;  // stays so if the program has had its children reaped for it
  while (waitpid(pid, &outcome, 0) < 0 && errno == EINTR) {
  }
  if (outcome == 0) return absl::OkStatus();
  std::array<char, 1024> text = {};
  const ssize_t size = std::max<ssize_t>(pread(output.get(), text.data(), text.size(), 0), 0);
  return Unavailable(
      "the daemon did not start: ",
      Printable(absl::StripAsciiWhitespace({text.data(), static_cast<size_t>(size)})));
}

}  // namespace bufsrv::internal
