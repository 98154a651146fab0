#include "client/cpp/session/session.h"

#include <grpc/grpc.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {
namespace {

// The sessions that Session::Shared() can use.
struct Directory {
  Mutex mutex;
  std::vector<std::weak_ptr<Session>> all ABSL_GUARDED_BY(mutex);
  std::vector<std::shared_ptr<Session>> kept ABSL_GUARDED_BY(mutex);
};

Directory& directory() { return OnePerProcess<Directory>(); }

absl::Status StartGrpc() {
  // gRPC aborts the process if it cannot open the few descriptors that it needs.
  std::array<Fd, 12> spare;
  for (Fd& each : spare) {
    each = Fd(eventfd(0, EFD_CLOEXEC));
    if (!each.valid()) return NoDescriptor();
  }
  spare = {};
  // It stays up from here on. Otherwise closing the last session would shut it down, on threads
  // that race with the process's exit.
  [[maybe_unused]] static const bool started = (grpc_init(), true);
  return absl::OkStatus();
}

class HoldRelease final : public Completion {
 public:
  HoldRelease(std::shared_ptr<Connection> connection, uint64_t request,
              std::shared_ptr<Region> region)
      : connection_(std::move(connection)), request_(request), region_(std::move(region)) {
    connection_->OweRelease();
  }

 private:
  bool OnPending(const Fence& /*fence*/, Stream /*stream*/) override {
    connection_->DelayRelease();
    is_delayed_ = true;
    return false;
  }

  void Finish(const absl::Status& /*work*/) override {
    // After the release, the daemon may ask for an unmap, and the cache can do that only if nobody
    // else shares the region. So drop our share first. But the cache has no share of a Window, nor
    // of anything once the daemon is gone. Dropping ours would unmap, which waits for the
    // destructor.
    if (connection_->alive() && region_.use_count() > 1) region_.reset();
    connection_->ReleaseOwed(request_, is_delayed_);
  }

  const std::shared_ptr<Connection> connection_;
  const uint64_t request_;
  std::shared_ptr<Region> region_;
  bool is_delayed_ = false;
};

// The session's thread. It returns when the session is closing and nothing is left to do.
void TendSession(Connection& connection, MappingCache& mappings) {
  for (GrowingNap nap;;) {
    const bool closing = connection.closing();
    const bool all_released = !connection.owes_releases();
    if (connection.alive()) connection.ReadMessages();
    bool unmap_waits = false;
    const auto unmap = [&] {
      unmap_waits = mappings.UnmapUnwanted(closing || !connection.alive());
    };
    // What is left must not be destroyed while CUDA goes down.
    while (!UnlessExiting(unmap)) pause();
    const bool flushed = connection.TryFlush();
    if (closing && all_released && !unmap_waits && flushed) return;
    // Nothing tells it when the GPU is idle, so while an unmap waits for that, it polls.
    const absl::Duration longest = unmap_waits ? nap.Next() : absl::InfiniteDuration();
    if (const bool woken = connection.Sleep(!flushed, longest); woken) nap = {};
  }
}

}  // namespace

Session::Session(std::unique_ptr<RpcLink> link, std::shared_ptr<Connection> connection)
    : link_(std::move(link)),
      connection_(std::move(connection)),
      mappings_(std::make_shared<MappingCache>(connection_)) {}

Session::~Session() {
  if (connection_->is_inherited()) {
    // The connection and the mappings live on too, through a thread that the fork did not copy.
    Abandon(std::move(link_));
    Abandon(std::move(deferred_));
    return;
  }
  deferred_->HandOver(CompletionQueue::Get().deferred());
  // The daemon frees what a session has mapped when it ends, so GPU memory must be unmapped first.
  connection_->Close(/*at_once=*/!mappings_->has_gpu_memory());
}

absl::StatusOr<std::shared_ptr<Session>> Session::Open(const Address& address,
                                                       const Interruption& interruption) {
  if (Generation() == 0) RETURN_IF_ERROR(StartGrpc());
  auto link = std::make_unique<RpcLink>(address);
  ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                   Connection::Open(address, interruption));
  auto session = std::make_shared<Session>(std::move(link), connection);
  // Now, since the folder may be gone by the first RPC.
  RETURN_IF_ERROR(session->ConnectRpc().status());
  RETURN_IF_ERROR(StartThread(
      [connection, mappings = session->mappings_] { TendSession(*connection, *mappings); }));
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
          by_id ? session->connection().daemon_id() == daemon_id : session->link_->IsAtItsAddress();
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

absl::Status Session::MakeBundle(uint64_t buffer, const BundleTable& table,
                                 const Interruption& interruption) {
  ASSIGN_OR_RETURN(const auto stub, ConnectRpc());
  v1::MakeBundleRequest message;
  message.set_buffer_id(buffer);
  const size_t pages = CountPages(table);
  if (stub == nullptr) {
    v1::RelayedCall all;
    all.set_method("MakeBundle");
    for (size_t page = 0; page < pages; ++page, message.Clear()) {
      ToWire(table, page, *message.mutable_contents());
      all.add_messages(message.SerializeAsString());
    }
    ASSIGN_OR_RETURN(const auto relayed, RelayedCall::Start(connection_, NewRequest(), all));
    RETURN_IF_ERROR(relayed->Await(interruption.ForSlowWork()));
    return relayed->Finish<v1::MakeBundleResponse>().status();
  }
  Call call(*connection_, interruption.ForSlowWork());
  v1::MakeBundleResponse response;
  const auto writer = stub->AsyncMakeBundle(&call.context, &response, &call.queue, &call);
  for (size_t page = 0; call.Await() && page < pages; ++page, message.Clear()) {
    ToWire(table, page, *message.mutable_contents());
    page + 1 < pages ? writer->Write(message, &call) : writer->WriteLast(message, {}, &call);
  }
  writer->Finish(&call.status, &call);
  call.Await();
  return OutcomeOf(call);
}

uint64_t Session::NewRequest(v1::Holder& holder) {
  holder.set_session_id(connection_->session_id());
  holder.set_hold_id(NewRequest());
  return holder.hold_id();
}

absl::StatusOr<Connection::Reply> Session::TryShortcut(uint64_t request,
                                                       const v1::SessionMessage& message,
                                                       const Interruption& interruption) {
  if (message.ByteSizeLong() > kMaxPacketBytes) return Connection::Reply();
  RETURN_IF_ERROR(CatchUp(interruption));
  return connection_->Exchange(request, message, interruption);
}

absl::StatusOr<v1::PublishResponse> Session::Publish(v1::PublishRequest request,
                                                     const Interruption& interruption) {
  v1::SessionMessage message;
  v1::SessionMessage::Publish& publish = *message.mutable_publish();
  publish.set_hold_id(NewRequest());
  *publish.mutable_request() = std::move(request);
  ASSIGN_OR_RETURN(const Connection::Reply reply,
                   TryShortcut(publish.hold_id(), message, interruption));
  if (reply.message.has_published()) return reply.message.published();
  return Ask(rpc::kPublish, publish.request(), interruption);
}

void Session::ReleaseAfterWork(uint64_t request, std::shared_ptr<Region> region, Device device,
                               Stream stream) {
  deferred_->SubmitOrDefer(std::make_shared<HoldRelease>(connection_, request, std::move(region)),
                           device, stream);
}

bool Session::SendDueReleases() {
  if (connection_->has_delayed_releases()) CompletionQueue::Get().PollUrgent();
  return connection_->has_delayed_releases();
}

absl::Status Session::AwaitDelayedReleases(const Interruption& interruption) {
  const auto all_sent = [&] { return !SendDueReleases(); };
  return WaitUntil(all_sent, kGpuBackoff, interruption, absl::Seconds(5)).status();
}

absl::Status Session::CatchUp(const Interruption& interruption) {
  deferred_->Retry();
  SendDueReleases();
  RETURN_IF_ERROR(connection_->CheckWorthAsking(interruption));
  return connection_->Flush(interruption);
}

absl::StatusOr<std::shared_ptr<Stub>> Session::PrepareRpc(size_t bytes,
                                                          const Interruption& interruption) {
  if (bytes > kMaxMessageBytes) {
    return Invalid("the request has ", bytes, " bytes and the limit is ", kMaxMessageBytes);
  }
  RETURN_IF_ERROR(CatchUp(interruption));
  return ConnectRpc();
}

absl::StatusOr<std::shared_ptr<Stub>> Session::ConnectRpc() {
  // gRPC does not survive a fork. Even if we have not started it in the parent, the program may
  // have.
  if (Generation() > 0) return nullptr;
  return link_->Connect();
}

absl::StatusOr<std::unique_ptr<RelayedCall>> Session::Relay(
    const char* method, const google::protobuf::MessageLite& request,
    std::function<void()> on_reply) {
  v1::RelayedCall call;
  call.set_method(method);
  call.add_messages(request.SerializeAsString());
  return RelayedCall::Start(connection_, NewRequest(), call, std::move(on_reply));
}

absl::Status Session::OutcomeOf(const Call& call) {
  absl::Status status = call.Outcome();
  if (absl::IsUnavailable(status) && connection_->IsAliveNow()) link_->NoteFailure();
  return status;
}

absl::StatusOr<double> TimeoutToWire(absl::Duration timeout) {
  const double seconds = absl::ToDoubleSeconds(timeout);
  RETURN_IF_ERROR(TimeoutFromWire(seconds).status());
  return seconds;
}

}  // namespace bufsrv::internal
