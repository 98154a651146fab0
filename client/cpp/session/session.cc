#include "client/cpp/session/session.h"

#include <algorithm>

namespace bufsrv::internal {
namespace {

// The sessions that Session::Shared() can use.
struct Directory {
  Mutex mutex;
  std::vector<std::weak_ptr<Session>> all ABSL_GUARDED_BY(mutex);
  std::vector<std::shared_ptr<Session>> kept ABSL_GUARDED_BY(mutex);
};

Directory& directory() { return OnePerProcess<Directory>(); }

}  // namespace

Session::Session(Address address, std::optional<FileId> socket_file,
                 std::shared_ptr<Connection> connection)
    : address_(std::move(address)),
      socket_file_(std::move(socket_file)),
      connection_(std::move(connection)),
      thread_(std::make_shared<SessionThread>(connection_)) {}

Session::~Session() {
  if (connection_->is_inherited()) {
    Abandon(std::move(thread_));
    Abandon(std::move(deferred_));
    return;
  }
  deferred_->HandOver(CompletionQueue::Get().deferred());
  thread_->Close();
}

absl::StatusOr<std::shared_ptr<Session>> Session::Open(const Address& address,
                                                       const Interruption& interruption) {
  const std::optional<FileId> socket_file = IdOfFile(address.session_socket());
  ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, Connection::Open(address, interruption));
  auto session = std::make_shared<Session>(address, socket_file, std::move(connection));
  RETURN_IF_ERROR(session->thread_->Start());
  Directory& sessions = directory();
  MutexLock lock(&sessions.mutex);
  std::erase_if(sessions.all, [](const auto& known) { return known.expired(); });
  sessions.all.push_back(session);
  return session;
}

absl::StatusOr<std::shared_ptr<Session>> Session::Shared(const Address& address, uint64_t daemon_id,
                                                         const Interruption& interruption) {
  Directory& sessions = directory();
  // Ending a session may unmap, so these outlive the lock.
  std::vector<std::shared_ptr<Session>> known;
  {
    MutexLock lock(&sessions.mutex);
    known = sessions.kept;
    std::erase_if(sessions.kept, [](const auto& kept) { return !kept->connection().alive(); });
    for (auto each = sessions.all.rbegin(); each != sessions.all.rend(); ++each) {
      known.push_back(each->lock());
    }
  }
  for (const bool by_id : {true, false}) {
    for (const std::shared_ptr<Session>& session : known) {
      if (session == nullptr || session->address().folder() != address.folder()) continue;
      const bool fits =
          by_id ? session->connection().daemon_id() == daemon_id : session->IsAtItsAddress();
      if (fits && session->connection().IsAliveNow()) return session;
    }
  }
  ASSIGN_OR_RETURN(std::shared_ptr<Session> session, Open(address, interruption));
  v1::SessionMessage message;
  message.set_passive(true);
  session->connection().Send(message);
  MutexLock lock(&sessions.mutex);
  // Of threads that race here, the first has its session kept.
  const bool is_first = std::ranges::none_of(sessions.kept, [&](const auto& kept) {
    return kept->connection().daemon_id() == session->connection().daemon_id();
  });
  if (is_first) sessions.kept.push_back(session);
  return session;
}

uint64_t Session::NewRequest(v1::Holder& holder) {
  holder.set_session_id(connection_->session_id());
  holder.set_hold_id(connection_->NewRequestId());
  return holder.hold_id();
}

absl::StatusOr<Reply> Session::Call(const char* method,
                                    const google::protobuf::MessageLite& request,
                                    const Interruption& interruption,
                                    std::shared_ptr<void> operands) {
  deferred_->Retry();
  SendDueReleases();
  if (operands == nullptr) return Exchange(connection_, method, request, interruption);
  RETURN_IF_ERROR(connection_->CheckWorthAsking(interruption));
  ASSIGN_OR_RETURN(const auto call, PendingCall::Start(connection_, method, {&request}));
  call->KeepUntilReply(std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
      shared_from_this(), std::move(operands)));
  return call->Finish(interruption);
}

void Session::ReleaseAfterWork(uint64_t request, std::shared_ptr<Region> region, Device device,
                               Stream stream) {
  deferred_->SubmitOrDefer(thread_->NewRelease(request, std::move(region)), device, stream);
}

bool Session::SendDueReleases() {
  if (thread_->has_delayed_releases()) CompletionQueue::Get().PollUrgent();
  return thread_->has_delayed_releases();
}

absl::Status Session::AwaitDelayedReleases(const Interruption& interruption) {
  const auto all_sent = [&] { return !SendDueReleases(); };
  const absl::Duration allowed = interruption.time_left() + interruption.grace();
  return WaitUntil(all_sent, kGpuBackoff, interruption, std::min(allowed, absl::Seconds(5)))
      .status();
}

}  // namespace bufsrv::internal
