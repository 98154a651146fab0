#include "server/rpc/session_handlers.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/epoll.h>

#include <array>
#include <cerrno>
#include <random>

#include "common/util/status.h"
#include "common/wire/protocol.h"
#include "common/wire/trust.h"
#include "server/rpc/messages.h"
#include "server/rpc/shortcuts.h"

namespace bufsrv::server {
namespace {

uint64_t RandomId() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

// The fields that a client of any version can read.
v1::SessionMessage FirstMessage() {
  v1::SessionMessage message;
  message.set_protocol(kProtocol);
  message.set_mismatch(
      "the daemon is bufsrv " BUFSRV_VERSION
      ", and this library is another version, which cannot use it. Install bufsrv " BUFSRV_VERSION
      " here; or save the daemon's data with its own `bufsrv get`, and end it with `bufsrv stop`");
  return message;
}

v1::SessionMessage ReplyTo(uint64_t request) {
  v1::SessionMessage message;
  message.mutable_reply()->set_hold_id(request);
  return message;
}

EndReason ReadEndReason(const v1::SessionMessage::Detach& detach) {
  if (detach.reason() == v1::SessionMessage::Detach::REASON_CLOSED) return EndReason::kClosed;
  const bool withdrawn = detach.reason() == v1::SessionMessage::Detach::REASON_WITHDRAWN;
  return withdrawn ? EndReason::kWithdrawn : EndReason::kLost;
}

}  // namespace

SessionHandlers::SessionHandlers(Store& store, v1::SessionMessage::Welcome welcome)
    : store_(store),
      daemon_id_(RandomId()),
      welcome_(std::move(welcome)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      threads_(epoll_.get(), [this] { CatchUp(); }) {
  store_.SetNotify([this](uint64_t session, uint64_t allocation, bool urgent) {
    v1::SessionMessage message;
    message.mutable_unmap()->set_allocation_id(allocation);
    message.mutable_unmap()->set_urgent(urgent);
    Send(session, message);
  });
}

SessionHandlers::~SessionHandlers() { store_.SetNotify(nullptr); }

absl::Status SessionHandlers::Start() {
  return epoll_.valid() ? threads_.Start() : SystemError(errno, "epoll");
}

void SessionHandlers::RelayTo(std::shared_ptr<grpc::Channel> channel, GrpcHandlers& handlers) {
  std::unique_ptr<Relay> relay;  // The old one ends after the lock.
  if (channel != nullptr) {
    relay = std::make_unique<Relay>(std::move(channel), handlers, threads_,
                                    std::bind_front(&SessionHandlers::Send, this));
  }
  MutexLock lock(&mutex_);
  relay_.swap(relay);
}

void SessionHandlers::CatchUp() {
  MutexLock lock(&mutex_);
  std::array<epoll_event, 64> events;
  sockets_mutex_.Lock();
  const size_t count = sockets_.size();
  sockets_mutex_.Unlock();
  // epoll takes the ready sockets in turn, so this many rounds reach them all.
  for (size_t rounds = count / events.size() + 1; rounds > 0; --rounds) {
    const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (int i = 0; i < ready; ++i) {
      const uint64_t session = events[i].data.u64;
      const std::shared_ptr<SessionSocket> socket = SocketOf(session);
      if ((events[i].events & EPOLLOUT) != 0) {
        // In this order, so that a message which another thread queues meanwhile is not stranded.
        Watch(EPOLL_CTL_MOD, socket->fd(), session, false);
        if (!socket->Flush()) Watch(EPOLL_CTL_MOD, socket->fd(), session, true);
      }
      if (HandleWaiting(session, *socket)) continue;
      if (relay_ != nullptr) relay_->Cancel({session, 0}, {session, UINT64_MAX});
      const size_t held = store_.EndSession(session);
      spdlog::log(held > 0 ? spdlog::level::info : spdlog::level::debug,
                  "pid {} ended while it held {} buffers", PeerOf(socket->fd()).pid, held);
      Watch(EPOLL_CTL_DEL, socket->fd(), session, false);
      MutexLock sockets_lock(&sockets_mutex_);
      sockets_.erase(session);
    }
    if (ready < static_cast<int>(events.size())) break;
  }
}

void SessionHandlers::Greet(Fd fd, const absl::Status& allowed) {
  const auto socket = std::make_shared<SessionSocket>(std::move(fd));
  const ucred peer = PeerOf(socket->fd());
  CatchUp();  // so that clients who have left do not count against the limit
  MutexLock lock(&mutex_);
  // A command connects only to see who we are, and must not show up as a client.
  if (pollfd closed = {socket->fd(), POLLRDHUP, 0}; poll(&closed, 1, 0) > 0) return;
  const absl::StatusOr<uint64_t> session = allowed.ok() ? store_.OpenSession(peer.pid) : allowed;
  v1::SessionMessage message = FirstMessage();
  if (!session.ok()) {
    message.set_refused(std::string(session.status().message()));
    message.set_at_limit(allowed.ok());
    if (allowed.ok()) spdlog::warn("refused pid {}: {}", peer.pid, message.refused());
    socket->Send(message);
    return;
  }
  spdlog::debug("pid {} of uid {} has connected", peer.pid, peer.uid);
  *message.mutable_welcome() = welcome_;
  message.mutable_welcome()->set_session_id(*session);
  message.mutable_welcome()->set_daemon_id(daemon_id_);
  message.mutable_welcome()->set_pid(getpid());
  if (!Watch(EPOLL_CTL_ADD, socket->fd(), *session, false)) {
    store_.EndSession(*session);
    return;
  }
  sockets_mutex_.Lock();
  sockets_.emplace(*session, socket);
  sockets_mutex_.Unlock();
  Send(*session, message);
}

bool SessionHandlers::HandleWaiting(uint64_t session, SessionSocket& socket) {
  // More than a socket holds, so that this catches up, but no client can keep us here.
  constexpr int kMaxMessages = 4096;
  v1::SessionMessage message;
  for (int i = 0; i < kMaxMessages; ++i) {
    Fd descriptor;
    const absl::StatusOr<bool> received = socket.Receive(message, descriptor);
    if (!received.value_or(false)) return received.ok();
    Handle(session, message, std::move(descriptor));
  }
  return true;
}

void SessionHandlers::Handle(uint64_t session, const v1::SessionMessage& message, Fd descriptor) {
  using Kind = v1::SessionMessage;
  Channels& channels = store_.channels();
  switch (message.kind_case()) {
    case Kind::kRelease:
      return store_.Release({session, message.release()});
    case Kind::kUnmapped:
      return store_.NoteUnmapped(message.unmapped(), session);
    case Kind::kKept:
      return store_.NoteKept(message.kept(), session);
    case Kind::kUntouched:
      return store_.NoteUntouched({session, message.untouched()});
    case Kind::kRetire:
      return store_.Retire({session, message.retire()});
    case Kind::kPassive:
      return store_.NotePassive(session);
    case Kind::kRelay:
      if (relay_ != nullptr) relay_->Start(session, message.relay(), descriptor);
      return;
    case Kind::kCancel:
      if (relay_ == nullptr) return;
      return relay_->Cancel({session, message.cancel()}, {session, message.cancel()});
    case Kind::kMap:
      return Send(session, ReplyTo(message.map()), store_.DescriptorOf({session, message.map()}));
    case Kind::kGet: {
      const v1::SessionMessage answer = TakeShortcut(store_, session, message);
      const bool will_map = message.get().unmaps_at_release() && answer.reply().has_buffer();
      return Send(session, answer,
                  will_map ? store_.DescriptorOf({session, answer.reply().hold_id()}) : Fd());
    }
    case Kind::kAllocate:
    case Kind::kOpen:
    case Kind::kPublish:
      return Send(session, TakeShortcut(store_, session, message));
    case Kind::kBoard:
      return channels.SetBoard(session, std::move(descriptor));
    case Kind::kPage:
      return Send(session, ReplyTo(message.page().hold_id()),
                  channels.DescriptorOf(message.page().page()));
    case Kind::kOpenReader:
      return OpenReader(session, message.open_reader());
    case Kind::kBegin:
      return channels.Begin({session, message.begin()});
    case Kind::kDetach:
      return channels.Detach({session, message.detach().hold_id()},
                             ReadEndReason(message.detach()));
    case Kind::kProgress:
      return channels.NoteProgress({session, message.progress().hold_id()},
                                   message.progress().passed_writer());
    default:
      return;
  }
}

void SessionHandlers::OpenReader(uint64_t session, const v1::SessionMessage::OpenReader& request) {
  const auto answer = [this, session,
                       number = request.hold_id()](const absl::StatusOr<EndpointFacts>& endpoint) {
    v1::SessionMessage message = ReplyTo(number);
    v1::SessionMessage::Reply& reply = *message.mutable_reply();
    if (endpoint.ok()) Describe(*endpoint, *reply.mutable_endpoint());
    reply.set_error_code(endpoint.status().raw_code());
    reply.set_error(std::string(endpoint.status().message()));
    Send(session, message);
  };
  store_.channels().OpenReader({session, request.hold_id()}, request.name(), request.wait(),
                               answer);
}

std::shared_ptr<SessionSocket> SessionHandlers::SocketOf(uint64_t session) {
  MutexLock lock(&sockets_mutex_);
  const auto found = sockets_.find(session);
  return found != sockets_.end() ? found->second : nullptr;
}

void SessionHandlers::Send(uint64_t session, const v1::SessionMessage& message, Fd descriptor) {
  const std::shared_ptr<SessionSocket> socket = SocketOf(session);
  if (socket != nullptr && !socket->Send(message, std::move(descriptor))) {
    Watch(EPOLL_CTL_MOD, socket->fd(), session, true);
  }
}

bool SessionHandlers::Watch(int operation, int fd, uint64_t key, bool writing) const {
  epoll_event event = {.events = EPOLLIN | (writing ? uint32_t{EPOLLOUT} : 0),
                       .data = {.u64 = key}};
  return epoll_ctl(epoll_.get(), operation, fd, &event) == 0;
}

}  // namespace bufsrv::server
