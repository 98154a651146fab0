#include "client/cpp/session/connection.h"

#include <poll.h>

#include <array>

#include "client/cpp/runtime/process.h"
#include "client/cpp/runtime/watch.h"
#include "client/cpp/session/mismatch.h"
#include "common/util/status.h"
#include "common/wire/trust.h"

namespace bufsrv::internal {

absl::Status NoAnswer() {
  return absl::DeadlineExceededError(
      "the daemon has not answered in time; it may be busy, or paused, which `bufsrv doctor` "
      "tells");
}

absl::Status DaemonGone() { return Unavailable("the daemon has stopped"); }

absl::Status NoDescriptor() {
  return absl::ResourceExhaustedError(
      "this process or the daemon has run out of file descriptors; raise `ulimit -n`");
}

Connection::Connection(Fd socket)
    : socket_(std::move(socket)), daemon_uid_(PeerOf(socket_.fd()).uid) {}

Connection::~Connection() {
  shutdown(socket_.fd(), SHUT_RDWR);
  ForgetUninherited(socket_.fd());
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const Address& address,
                                                             const Interruption& interruption) {
  ASSIGN_OR_RETURN(Fd socket, OpenUninherited([&] { return SessionSocket::Connect(address); }));
  auto connection = std::make_shared<Connection>(std::move(socket));
  if (!connection->wake_.valid() || !connection->epoll_.valid() ||
      !connection->SetWakesOnMessage(true, EPOLL_CTL_ADD)) {
    return SystemError(errno, "opening a session");
  }
  RETURN_IF_ERROR(connection->AwaitWelcome(address, interruption));
  return connection;
}

absl::Status Connection::AwaitWelcome(const Address& address, const Interruption& interruption) {
  const auto look = [&]() -> absl::StatusOr<bool> {
    v1::SessionMessage message;
    Fd ignored;
    const absl::StatusOr<bool> received = socket_.Receive(message, ignored);
    if (!received.ok()) {
      return Unavailable("the daemon is stopping, or has run out of file descriptors");
    }
    if (!*received) return false;
    if (message.protocol() != kProtocol) return Mismatch(address, message.protocol());
    if (message.at_limit()) return Invalid(message.refused());
    if (message.has_refused()) return absl::PermissionDeniedError(message.refused());
    welcome_ = message.welcome();
    return message.has_welcome();
  };
  const auto pause = [this](const WaitState& state) {
    Sleep(/*until_writable=*/false, absl::FromChrono(state.longest));
  };
  return Await(look, pause, interruption);
}

absl::Status Connection::Await(absl::FunctionRef<absl::StatusOr<bool>()> look,
                               absl::FunctionRef<void(const WaitState&)> pause,
                               const Interruption& interruption) {
  constexpr std::chrono::nanoseconds kStep = std::chrono::milliseconds(2);
  ASSIGN_OR_RETURN(const bool in_time,
                   WaitUntil(look, pause, interruption, interruption.time_left()));
  if (in_time) return absl::OkStatus();
  std::chrono::nanoseconds overtime = {};
  const auto look_late = [&]() -> absl::StatusOr<bool> {
    const bool is_silent = overtime >= kStep && IsSilent();
    absl::StatusOr<bool> done = look();
    const bool is_over = is_silent || absl::FromChrono(overtime) > interruption.grace();
    return done.value_or(true) || !is_over ? done : NoAnswer();
  };
  const auto pause_briefly = [&](const WaitState& state) {
    overtime = state.waited;
    pause({state.waited, std::min(state.longest, std::max(kStep, state.waited / 8))});
  };
  return WaitUntil(look_late, pause_briefly, interruption).status();
}

absl::Status Connection::CheckWorthAsking(const Interruption& interruption) {
  const bool in_vain =
      pulse_.awaits_answer() && interruption.time_left() <= absl::ZeroDuration() && IsSilent();
  return in_vain ? NoAnswer() : absl::OkStatus();
}

bool Connection::IsSilent() {
  if (session_id() == 0) return false;  // Nothing may come before the welcome.
  ReadMessages();
  const Pulse::Reading pulse = pulse_.Take(welcome_.pid(), PeerOf(socket_.fd()).pid);
  if (pulse.needs_ping) {
    v1::SessionMessage ping;
    ping.mutable_call()->set_method("MapPage");  // with the id 0, which no other call has
    Send(ping);
  }
  return pulse.is_silent && alive_;
}

bool Connection::IsAliveNow() const {
  pollfd closed = {socket_.fd(), POLLRDHUP, 0};
  return alive_ && poll(&closed, 1, 0) <= 0;
}

void Connection::Send(const v1::SessionMessage& message, Fd descriptor) {
  if (!socket_.Send(message, std::move(descriptor))) Wake();
}

void Connection::Release(uint64_t request) {
  v1::SessionMessage message;
  message.set_release(request);
  Send(message);
}

void Connection::ShutDownIfFlushed() {
  if (!TryFlush()) return;
  is_shut_down_ = true;
  shutdown(socket_.fd(), SHUT_RDWR);
}

bool Connection::ReadMessage() {
  v1::SessionMessage message;
  Fd descriptor;
  const absl::StatusOr<bool> received = socket_.Receive(message, descriptor);
  if (received.ok() && !*received) return false;
  if (!received.ok()) {
    const bool is_news = alive_.exchange(false) && !is_shut_down_;
    replies_.Close();
    Wake();
    if (!is_news) return true;
    replies_.NotifyAll();
    Watch::PokeAll();
  } else if (message.has_unmap()) {
    MutexLock lock(&mutex_);
    unmap_requests_[message.unmap().allocation_id()] |= message.unmap().urgent();
    Wake();
  } else if (message.reply().request_id() == 0) {
    pulse_.NoteAnswer();
  } else if (replies_.Deliver({std::move(*message.mutable_reply()), std::move(descriptor)})) {
    Wake();
  }
  return true;
}

bool Connection::SetWakesOnMessage(bool wakes, int operation) const {
  epoll_event event = {.events = wakes ? uint32_t{EPOLLIN} : 0, .data = {}};
  return epoll_ctl(epoll_.get(), operation, socket_.fd(), &event) == 0;
}

absl::flat_hash_map<uint64_t, bool> Connection::TakeUnmapRequests() {
  MutexLock lock(&mutex_);
  return std::exchange(unmap_requests_, {});
}

bool Connection::Sleep(bool until_writable, absl::Duration limit) const {
  std::array<pollfd, 3> fds = {{{wake_.get(), POLLIN, 0},
                                {alive_ ? epoll_.get() : -1, POLLIN, 0},
                                {alive_ && until_writable ? socket_.fd() : -1, POLLOUT, 0}}};
  const timespec time = absl::ToTimespec(limit);
  ppoll(fds.data(), fds.size(), limit != absl::InfiniteDuration() ? &time : nullptr, nullptr);
  eventfd_t wakes = 0;
  return fds[0].revents != 0 && eventfd_read(wake_.get(), &wakes) == 0;
}

void Connection::Wake() const { eventfd_write(wake_.get(), 1); }

}  // namespace bufsrv::internal
