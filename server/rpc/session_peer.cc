#include "server/rpc/session_peer.h"

#include <sys/epoll.h>

#include "common/wire/payload.h"

namespace bufsrv::server {

// All the requests come in one packet, and all the responses go in one.
class SessionPeer::Stream final : public CallStream {
 public:
  Stream(std::shared_ptr<SessionPeer> peer, uint64_t request, std::shared_ptr<v1::Payload> requests)
      : peer_(std::move(peer)), request_(request), requests_(std::move(requests)) {}

  bool Read(std::string& bytes) override {
    if (read_ == requests_->messages_size()) return false;
    bytes = std::move(*requests_->mutable_messages(read_++));
    return true;
  }

  bool Write(std::string bytes) override {
    responses_.add_messages(std::move(bytes));
    return true;
  }

  void End(const absl::Status& status, Fd descriptor) override {
    peer_->mutex_.Lock();
    peer_->calls_.erase(request_);
    peer_->mutex_.Unlock();
    // A reply that is too long for a packet goes without `descriptor`.
    absl::StatusOr<Fd> memfd = status.ok() ? SpillPayload(responses_) : status;
    if (memfd.ok() && memfd->valid()) descriptor = std::exchange(*memfd, Fd());
    v1::SessionMessage message;
    v1::SessionMessage::Reply& reply = *message.mutable_reply();
    reply.set_request_id(request_);
    reply.set_error_code(memfd.status().raw_code());
    reply.set_error(std::string(memfd.status().message().substr(0, kMaxPacketBytes / 2)));
    if (memfd.ok()) *reply.mutable_payload() = std::move(responses_);
    peer_->Send(message, std::move(descriptor));
  }

 private:
  const std::shared_ptr<SessionPeer> peer_;
  const uint64_t request_;
  const std::shared_ptr<v1::Payload> requests_;
  int read_ = 0;
  v1::Payload responses_;
};

bool SessionPeer::ControlEpoll(int operation, bool until_writable) const {
  epoll_event event = {.events = EPOLLIN | (until_writable ? uint32_t{EPOLLOUT} : 0),
                       .data = {.u64 = session_}};
  return epoll_ctl(epoll_->get(), operation, socket_.fd(), &event) == 0;
}

bool SessionPeer::Register() const { return ControlEpoll(EPOLL_CTL_ADD, false); }

void SessionPeer::Close() {
  ControlEpoll(EPOLL_CTL_DEL, false);
  shutdown(socket_.fd(), SHUT_RDWR);
  mutex_.Lock();
  const auto calls = std::exchange(calls_, {});
  mutex_.Unlock();
  for (const auto& [request, cancellation] : calls) cancellation.Cancel();
}

void SessionPeer::Send(const v1::SessionMessage& message, Fd descriptor) {
  if (!socket_.Send(message, std::move(descriptor))) ControlEpoll(EPOLL_CTL_MOD, true);
}

void SessionPeer::Flush() {
  // In this order, so that a message which another thread queues meanwhile is not stranded.
  ControlEpoll(EPOLL_CTL_MOD, false);
  if (!socket_.Flush()) ControlEpoll(EPOLL_CTL_MOD, true);
}

CallPtr SessionPeer::NewCall(uint64_t request, std::shared_ptr<v1::Payload> requests) {
  MutexLock lock(&mutex_);
  return std::make_shared<Call>(
      std::make_unique<Stream>(shared_from_this(), request, std::move(requests)), calls_[request]);
}

void SessionPeer::Cancel(uint64_t request) {
  mutex_.Lock();
  const auto call = calls_.extract(request);
  mutex_.Unlock();
  if (!call.empty()) call.mapped().Cancel();
}

}  // namespace bufsrv::server
