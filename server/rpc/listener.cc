#include "server/rpc/listener.h"

#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "absl/time/clock.h"
#include "common/util/mutex.h"
#include "common/wire/envelope.h"
#include "common/wire/trust.h"

namespace bufsrv::server {

void UsingReserve(absl::FunctionRef<void()> open, int reserved) {
  static Mutex mutex;
  MutexLock lock(&mutex);
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  const rlimit raised = {files.rlim_max, files.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  open();
  files.rlim_cur = std::min(files.rlim_cur, files.rlim_max - reserved);
  setrlimit(RLIMIT_NOFILE, &files);
}

Listener::Listener(Fd listener, std::optional<gid_t> group, Greet greet, int reserved)
    : listener_(std::move(listener)), group_(group), greet_(std::move(greet)), reserved_(reserved) {
  UsingReserve([&] { spare_ = Fd(eventfd(0, EFD_CLOEXEC)); }, reserved_);
}

void Listener::ReplaceFrom(int sender) {
  listener_ = Fd();
  std::array<char, 8> packet = {};
  UsingReserve([&] { ReceiveWith(sender, packet, listener_); });
}

void Listener::Accept() {
  Fd socket;
  bool ran_out = false;
  const auto accept = [&] {
    socket = Fd(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    ran_out = !socket.valid() && (errno == EMFILE || errno == ENFILE);
  };
  accept();
  if (ran_out && reserved_ > 0) UsingReserve(accept);
  const bool refuses = ran_out;
  if (refuses) {
    spare_ = Fd();
    UsingReserve(accept);
  }
  if (socket.valid()) {
    absl::Status allowed = CheckClient(socket.get(), group_);
    if (refuses) {
      allowed.Update(absl::ResourceExhaustedError(
          "the daemon has run out of file descriptors; close clients, delete names, or raise its "
          "`ulimit -n`"));
    }
    if (!allowed.ok()) spdlog::warn("refused a client: {}", std::string(allowed.message()));
    greet_(std::move(socket), allowed);
  }
  if (!spare_.valid()) UsingReserve([&] { spare_ = Fd(eventfd(0, EFD_CLOEXEC)); });
  if (ran_out) absl::SleepFor(absl::Milliseconds(50));  // Another thread took the spare's number.
}

}  // namespace bufsrv::server
