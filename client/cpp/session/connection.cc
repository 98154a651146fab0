#include "client/cpp/session/connection.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <array>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "client/cpp/runtime/process.h"
#include "client/cpp/runtime/watch.h"
#include "client/cpp/session/mismatch.h"
#include "common/util/status.h"
#include "common/wire/protocol.h"
#include "common/wire/trust.h"

namespace bufsrv::internal {
namespace {

// A pause that ends when the socket is ready.
auto UntilReady(int fd, int16_t events) {
  return [fd, events](const WaitState& state) {
    pollfd ready = {fd, events, 0};
    const timespec limit = absl::ToTimespec(absl::FromChrono(state.longest));
    ppoll(&ready, 1, &limit, nullptr);
  };
}

}  // namespace

absl::Status NoAnswer() {
  return absl::DeadlineExceededError(
      "the daemon has not answered in time; it may be paused, which `bufsrv doctor` tells");
}

absl::Status DaemonGone() { return Unavailable("the daemon has stopped"); }

absl::Status NoDescriptor() {
  return absl::ResourceExhaustedError(
      "this process or the daemon has run out of file descriptors; raise `ulimit -n`");
}

Connection::Connection(Fd socket)
    : socket_(std::move(socket)),
      daemon_uid_(PeerOf(socket_.fd()).uid),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

Connection::~Connection() {
  shutdown(socket_.fd(), SHUT_RDWR);
  ForgetUninherited(socket_.fd());
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const Address& address,
                                                             const Interruption& interruption) {
  ASSIGN_OR_RETURN(Fd socket, OpenUninherited([&] { return SessionSocket::Connect(address); }));
  auto connection = std::make_shared<Connection>(std::move(socket));
  if (!connection->wake_.valid()) return SystemError(errno, "eventfd");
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
  return Await(look, UntilReady(socket_.fd(), POLLIN), interruption);
}

absl::Status Connection::Await(absl::FunctionRef<absl::StatusOr<bool>()> look,
                               absl::FunctionRef<void(const WaitState&)> pause,
                               const Interruption& interruption) {
  constexpr std::chrono::nanoseconds kStep = std::chrono::milliseconds(2);
  constexpr std::chrono::nanoseconds kOvertime = std::chrono::milliseconds(700);
  ASSIGN_OR_RETURN(const bool in_time,
                   WaitUntil(look, pause, interruption, interruption.time_left()));
  if (in_time) return absl::OkStatus();
  std::chrono::nanoseconds overtime = {};
  const auto look_late = [&]() -> absl::StatusOr<bool> {
    const bool is_silent = overtime >= kStep && IsSilent();
    absl::StatusOr<bool> done = look();
    const bool is_over = is_silent || (overtime > kOvertime && !interruption.is_for_slow_work());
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

absl::StatusOr<Fd> Connection::DescriptorFor(uint64_t request, const Interruption& interruption) {
  // Replies are told apart by the request id alone, so threads that ask about one take turns.
  const auto take_turn = [&] {
    MutexLock lock(&mutex_);
    return being_mapped_.insert(request).second;
  };
  const auto pause = [](const WaitState&) { absl::SleepFor(absl::Microseconds(100)); };
  RETURN_IF_ERROR(Await(take_turn, pause, interruption));
  const absl::Cleanup end_turn = [&] {
    MutexLock lock(&mutex_);
    being_mapped_.erase(request);
  };
  v1::SessionMessage message;
  message.set_map(request);
  ASSIGN_OR_RETURN(Reply reply, Exchange(request, message, interruption));
  if (!reply.descriptor.valid()) return NoDescriptor();
  return std::move(reply.descriptor);
}

bool Connection::IsSilent() {
  if (session_id() == 0) return false;  // Nothing may come before the welcome.
  ReadMessages();
  const Pulse::Reading pulse = pulse_.Take(welcome_.pid(), PeerOf(socket_.fd()).pid);
  if (pulse.needs_ping) {
    v1::SessionMessage ping;
    ping.mutable_page();  // No request has the id 0, and no page that number.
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

absl::Status Connection::Flush(const Interruption& interruption) {
  const auto look = [this] { return TryFlush(); };
  RETURN_IF_ERROR(Await(look, UntilReady(socket_.fd(), POLLOUT), interruption));
  return alive_ ? absl::OkStatus() : DaemonGone();
}

absl::StatusOr<Connection::Reply> Connection::Exchange(uint64_t request,
                                                       const v1::SessionMessage& message,
                                                       const Interruption& interruption,
                                                       bool may_not_come) {
  RETURN_IF_ERROR(CheckWorthAsking(interruption));
  Post(request, message);
  const absl::Status status = AwaitReply(request, interruption, may_not_come);
  std::optional<Reply> reply = TakeReply(request);
  RETURN_IF_ERROR(status);
  if (reply) return *std::move(reply);
  return alive_ ? absl::DeadlineExceededError("no reply came") : DaemonGone();
}

void Connection::Post(uint64_t request, const v1::SessionMessage& message, Fd descriptor,
                      std::function<void()> on_reply) {
  {
    MutexLock lock(&mutex_);
    if (!alive_ && on_reply) on_reply();
    replies_[request].on_reply = std::move(on_reply);
  }
  Send(message, std::move(descriptor));
}

std::optional<Connection::Reply> Connection::TakeReply(uint64_t request) {
  MutexLock lock(&mutex_);
  return std::move(replies_.extract(request).mapped().reply);
}

void Connection::WakePosters() {
  MutexLock lock(&mutex_);
  for (const auto& [request, expected] : replies_) {
    if (expected.on_reply) expected.on_reply();
  }
}

absl::Status Connection::AwaitReply(uint64_t request, const Interruption& interruption,
                                    bool may_not_come) {
  // The caller reads the socket too: the reply is usually sooner than a sleeping thread wakes, and
  // the session's thread may be held up in an unmap.
  const auto look = [&] {
    ReadMessages();
    MutexLock lock(&mutex_);
    return !alive_ || replies_[request].reply.has_value();
  };
  // A daemon that has been idle may take some hundred microseconds to wake.
  const std::chrono::microseconds spin(interruption.is_for_urgent_work() ? 1000 : 100);
  const auto pause = [&](const WaitState& state) {
    if (state.waited < spin) {
      sched_yield();
      return;
    }
    MutexLock lock(&mutex_);
    if (!alive_ || replies_[request].reply) return;
    reply_came_.WaitWithTimeout(&mutex_, absl::FromChrono(state.longest));
  };
  return may_not_come ? WaitUntil(look, pause, interruption, interruption.time_left()).status()
                      : Await(look, pause, interruption);
}

void Connection::Release(uint64_t request) {
  v1::SessionMessage message;
  message.set_release(request);
  Send(message);
}

void Connection::ReleaseOwed(uint64_t request, bool was_delayed) {
  Release(request);
  if (was_delayed) --delayed_releases_;
  if (--owed_releases_ == 0 && closing_) Wake();
}

void Connection::Close(bool at_once) {
  closing_ = true;
  Wake();
  if (at_once && !owes_releases() && TryFlush()) shutdown(socket_.fd(), SHUT_RDWR);
}

void Connection::NoteDaemonGone() {
  mutex_.Lock();
  const bool is_news = alive_.exchange(false);
  reply_came_.SignalAll();
  mutex_.Unlock();
  Wake();
  if (!is_news || closing_) return;
  WakePosters();
  Watch::PokeAll();
}

void Connection::ReadMessages() {
  for (v1::SessionMessage message;;) {
    Fd descriptor;
    const absl::StatusOr<bool> received = socket_.Receive(message, descriptor);
    if (received.ok() && !*received) return;
    if (!received.ok()) return NoteDaemonGone();
    MutexLock lock(&mutex_);
    reply_came_.SignalAll();
    if (message.has_unmap()) {
      unmap_requests_[message.unmap().allocation_id()] |= message.unmap().urgent();
      Wake();
    } else if (message.has_reply() && message.reply().hold_id() == 0) {
      pulse_.NoteAnswer();
    } else if (const auto asked = replies_.find(message.reply().hold_id());
               asked != replies_.end()) {
      asked->second.reply = {std::move(*message.mutable_reply()), std::move(descriptor)};
      if (asked->second.on_reply) asked->second.on_reply();
    }
  }
}

absl::flat_hash_map<uint64_t, bool> Connection::TakeUnmapRequests() {
  MutexLock lock(&mutex_);
  return std::exchange(unmap_requests_, {});
}

bool Connection::Sleep(bool until_writable, absl::Duration limit) const {
  const auto events = static_cast<int16_t>(POLLIN | (until_writable ? POLLOUT : 0));
  std::array<pollfd, 2> fds = {{{wake_.get(), POLLIN, 0}, {alive_ ? socket_.fd() : -1, events, 0}}};
  const timespec time = absl::ToTimespec(limit);
  ppoll(fds.data(), fds.size(), limit != absl::InfiniteDuration() ? &time : nullptr, nullptr);
  eventfd_t wakes = 0;
  return fds[0].revents != 0 && eventfd_read(wake_.get(), &wakes) == 0;
}

void Connection::Wake() const { eventfd_write(wake_.get(), 1); }

}  // namespace bufsrv::internal
