#include "tests/cpp/daemon.h"

#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bufsrv/client.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

// Each of a process's threads stops in its own time.
bool HasStopped(pid_t pid) {
  const std::filesystem::directory_iterator threads(absl::StrCat("/proc/", pid, "/task"));
  return std::ranges::all_of(threads, [](const std::filesystem::directory_entry& thread) {
    std::string facts;
    std::getline(std::ifstream(thread.path() / "stat"), facts);
    return absl::StrContains(facts, ") T ");
  });
}

}  // namespace

Daemon::Daemon(std::string folder) : folder_(std::move(folder)) {
  if (folder_.empty()) mkdtemp((folder_ = "/tmp/bufsrv-test-XXXXXX").data());
  std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("bufsrv");
  std::string words[] = {"serve", "--memory-limit=64M", "--pool-ttl=20ms", "--address"};
  char* arguments[] = {program.data(),  words[0].data(), words[1].data(), words[2].data(),
                       words[3].data(), folder_.data(),  nullptr};
  EXPECT_EQ(posix_spawn(&pid_, arguments[0], nullptr, nullptr, arguments, environ), 0);
  EXPECT_TRUE(Eventually([&] { return Client::Connect({folder_}).ok(); }));
}

// A sanitizer's finding in the daemon shows as its exit status.
Daemon::~Daemon() {
  if (pid_ > 0) {
    EXPECT_EQ(End(SIGTERM), 0);
  }
  std::filesystem::remove_all(folder_);
}

pid_t Daemon::ServerPid() const {
  pid_t server = 0;
  std::ifstream(folder_ + "/daemon.pid") >> server;
  return server;
}

int Daemon::End(int signal) {
  if (pid_ == 0) return -1;  // To kill(), 0 means the whole process group.
  int status = 0;
  kill(pid_, signal);
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

void Daemon::WhilePaused(absl::FunctionRef<void()> work) const {
  const pid_t server = ServerPid();
  ASSERT_GT(server, 0);
  kill(server, SIGSTOP);
  const absl::Cleanup resume = [server] { kill(server, SIGCONT); };
  ASSERT_TRUE(Eventually([server] { return HasStopped(server); }));
  work();
}

}  // namespace bufsrv::test
