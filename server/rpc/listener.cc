#include "server/rpc/listener.h"

#include <spdlog/spdlog.h>
#include <sys/eventfd.h>

#include <cerrno>

#include "absl/time/clock.h"
#include "common/wire/trust.h"

namespace bufsrv::server {

Listener::Listener(Fd listener, std::optional<gid_t> group, Greet greet)
    : listener_(std::move(listener)),
      group_(group),
      greet_(std::move(greet)),
      spare_(eventfd(0, EFD_CLOEXEC)) {}

void Listener::Accept() {
  const auto accept_one = [this] {
    return Fd(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  if (!spare_.valid()) spare_ = Fd(eventfd(0, EFD_CLOEXEC));
  if (Fd socket = accept_one(); socket.valid()) {
    const absl::Status allowed = CheckClient(socket.get(), group_);
    if (!allowed.ok()) spdlog::warn("refused a client: {}", std::string(allowed.message()));
    return greet_(std::move(socket), allowed);
  }
  if (errno != EMFILE && errno != ENFILE) return;
  spdlog::warn("refused a client: the daemon has run out of file descriptors");
  spare_ = Fd();
  // Another thread may have taken the spare's place.
  if (!accept_one().valid()) absl::SleepFor(absl::Milliseconds(50));
  spare_ = Fd(eventfd(0, EFD_CLOEXEC));
}

}  // namespace bufsrv::server
