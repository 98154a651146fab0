#include "tests/cpp/daemon.h"

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "bufsrv/client.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {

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

int Daemon::End(int signal) {
  if (pid_ == 0) return -1;  // To kill(), 0 means the whole process group.
  int status = 0;
  kill(pid_, signal);
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

}  // namespace bufsrv::test
