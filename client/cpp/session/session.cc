#include "client/cpp/session/session.h"

#include <grpc/grpc.h>
#include <sys/eventfd.h>

#include <array>
#include <map>

#include "absl/time/clock.h"
#include "common/util/mutex.h"
#include "common/util/trace.h"

namespace bufsrv::internal {
namespace {

struct Directory {
  Mutex mutex;
  std::map<std::string, std::weak_ptr<Session>> newest ABSL_GUARDED_BY(mutex);
  std::vector<std::shared_ptr<Session>> kept ABSL_GUARDED_BY(mutex);
};

Directory& directory() {
  static auto* const instance = new Directory;
  return *instance;
}

// gRPC aborts the process if it cannot open the few that it needs to start.
absl::Status CheckSpareDescriptors() {
  std::array<Fd, 12> spare;
  for (Fd& each : spare) {
    each = Fd(eventfd(0, EFD_CLOEXEC));
    if (!each.valid()) return NoDescriptor();
  }
  return absl::OkStatus();
}

}  // namespace

Call::~Call() {
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }
}

bool Call::Await() {
  const Trace trace("wait for the daemon");
  void* tag = nullptr;
  bool ok = false;
  const gpr_timespec slice =
      gpr_time_from_micros(absl::ToInt64Microseconds(Interruption::kWaitSlice), GPR_TIMESPAN);
  while (queue.AsyncNext(&tag, &ok, gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), slice)) ==
         grpc::CompletionQueue::TIMEOUT) {
    if (!ended_by_.ok()) continue;
    ended_by_ = connection_.alive() ? interruption_.Check() : DaemonGone();
    if (!ended_by_.ok()) context.TryCancel();
  }
  return ok;
}

absl::Status Call::Outcome() const {
  RETURN_IF_ERROR(ended_by_);
  // gRPC may have reached the daemon's next run, whose refusal would only mislead.
  return status.ok() || connection_.IsAliveNow() ? FromGrpc(status) : DaemonGone();
}

Session::Session(Address address, std::shared_ptr<Connection> connection)
    : address_(std::move(address)),
      connection_(std::move(connection)),
      stub_(v1::BufferService::NewStub(OpenChannel(address_))) {}

Session::~Session() {
  if (IsForked()) {
    // The connection lives on too, through the share of a thread that the fork did not copy.
    Abandon(std::move(stub_));
  } else {
    connection_->Close();
  }
}

absl::StatusOr<std::shared_ptr<Session>> Session::Open(const Address& address,
                                                       const Interruption& interruption) {
  RETURN_IF_ERROR(CheckNotForked());
  RETURN_IF_ERROR(CheckSpareDescriptors());
  // gRPC stays up from here on. Otherwise closing the last session would shut it down, on threads
  // that race with the process's exit.
  [[maybe_unused]] static const bool started = (grpc_init(), true);
  ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, Connection::Open(address, interruption));
  auto session = std::make_shared<Session>(address, std::move(connection));
  Directory& sessions = directory();
  MutexLock lock(&sessions.mutex);
  std::erase_if(sessions.newest, [](const auto& entry) { return entry.second.expired(); });
  sessions.newest[address.folder()] = session;
  return session;
}

absl::StatusOr<std::shared_ptr<Session>> Session::Shared(const Address& address) {
  RETURN_IF_ERROR(CheckNotForked());
  Directory& sessions = directory();
  {
    MutexLock lock(&sessions.mutex);
    std::erase_if(sessions.kept,
                  [](const auto& session) { return !session->connection().IsAliveNow(); });
    for (const std::shared_ptr<Session>& session : sessions.kept) {
      if (session->address().folder() == address.folder()) return session;
    }
    std::shared_ptr<Session> session = sessions.newest[address.folder()].lock();
    if (session != nullptr && session->connection().IsAliveNow()) return session;
  }
  ASSIGN_OR_RETURN(std::shared_ptr<Session> session, Open(address, {}));
  MutexLock lock(&sessions.mutex);
  sessions.kept.push_back(session);
  return session;
}

absl::Status Session::MakeBundle(uint64_t buffer, const BundleTable& table,
                                 const Interruption& interruption) {
  Call call(*connection_, interruption);
  v1::MakeBundleResponse response;
  const auto writer = stub_->AsyncMakeBundle(&call.context, &response, &call.queue, &call);
  v1::MakeBundleRequest message;
  message.set_buffer_id(buffer);
  const size_t pages = CountPages(table);
  for (size_t page = 0; call.Await() && page < pages; ++page, message.Clear()) {
    ToWire(table, page, *message.mutable_contents());
    page + 1 < pages ? writer->Write(message, &call) : writer->WriteLast(message, {}, &call);
  }
  writer->Finish(&call.status, &call);
  call.Await();
  return call.Outcome();
}

absl::StatusOr<Buffer> Session::AcquireNew(absl::FunctionRef<absl::StatusOr<Buffer>()> acquire,
                                           const Interruption& interruption) {
  const bool had_pending = connection_->SendDueReleases();
  absl::StatusOr<Buffer> buffer = acquire();
  if (!had_pending || !absl::IsResourceExhausted(buffer.status())) return buffer;
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  while (connection_->SendDueReleases() && absl::Now() < deadline) {
    RETURN_IF_ERROR(interruption.Check());
    absl::SleepFor(absl::Milliseconds(1));
  }
  return acquire();
}

uint64_t Session::NewRequest(v1::Holder& holder) {
  holder.set_session_id(connection_->session_id());
  holder.set_hold_id(NewRequest());
  return holder.hold_id();
}

absl::StatusOr<v1::SessionMessage::Reply> Session::TryShortcut(uint64_t hold,
                                                               const v1::SessionMessage& message,
                                                               const Interruption& interruption) {
  if (message.ByteSizeLong() > kMaxPacketBytes) return v1::SessionMessage::Reply();
  RETURN_IF_ERROR(connection_->CatchUp(interruption));
  ASSIGN_OR_RETURN(Connection::Reply reply, connection_->Exchange(hold, message, interruption));
  return std::move(reply.message);
}

template <typename Request>
absl::StatusOr<Buffer> Session::AcquireSoon(Method<Request, v1::Buffer> method, Request& request,
                                            const v1::SessionMessage& message,
                                            const Interruption& interruption) {
  const uint64_t hold = NewRequest(*request.mutable_holder());
  const auto ask = [&]() -> absl::StatusOr<v1::Buffer> {
    ASSIGN_OR_RETURN(v1::SessionMessage::Reply reply, TryShortcut(hold, message, interruption));
    if (reply.has_buffer()) return std::move(*reply.mutable_buffer());
    return Ask(method, request, interruption);
  };
  return Adopt(hold, ask(), interruption);
}

absl::StatusOr<Buffer> Session::Get(v1::GetRequest request, const Interruption& interruption) {
  v1::SessionMessage message;
  *message.mutable_get() = std::move(request);
  return AcquireSoon(&Stub::AsyncGet, *message.mutable_get(), message, interruption);
}

absl::StatusOr<Buffer> Session::Allocate(v1::AllocateRequest request,
                                         const Interruption& interruption) {
  if (request.zero() || request.durable()) {
    return Acquire(&Stub::AsyncAllocate, request, interruption);
  }
  v1::SessionMessage message;
  *message.mutable_allocate() = std::move(request);
  return AcquireSoon(&Stub::AsyncAllocate, *message.mutable_allocate(), message, interruption);
}

absl::StatusOr<Buffer> Session::OpenBuffer(v1::OpenRequest request,
                                           const Interruption& interruption) {
  v1::SessionMessage message;
  *message.mutable_open() = std::move(request);
  return AcquireSoon(&Stub::AsyncOpen, *message.mutable_open(), message, interruption);
}

absl::StatusOr<v1::PublishResponse> Session::Publish(v1::PublishRequest request,
                                                     const Interruption& interruption) {
  v1::SessionMessage message;
  v1::SessionMessage::Publish& publish = *message.mutable_publish();
  publish.set_hold_id(NewRequest());
  *publish.mutable_request() = std::move(request);
  ASSIGN_OR_RETURN(const v1::SessionMessage::Reply reply,
                   TryShortcut(publish.hold_id(), message, interruption));
  if (reply.has_published()) return reply.published();
  return Ask(&Stub::AsyncPublish, publish.request(), interruption);
}

absl::StatusOr<Buffer> Session::Adopt(uint64_t id, absl::StatusOr<v1::Buffer> reply,
                                      const Interruption& interruption) {
  // Made first, so that every failure releases it: the daemon may have granted an interrupted call.
  auto hold = std::make_shared<Hold>(shared_from_this(), id);
  ASSIGN_OR_RETURN(hold->facts, std::move(reply));
  v1::Buffer& facts = hold->facts;
  ASSIGN_OR_RETURN(hold->device, DeviceFromWire(facts.device()));
  ASSIGN_OR_RETURN(Layout layout, FromWire(facts.layout()));
  hold->nbytes = layout.nbytes();
  hold->durable = facts.durable();
  if (facts.has_contents()) {
    const std::unique_ptr<v1::Contents> page(facts.release_contents());
    ASSIGN_OR_RETURN(hold->table, TableFromWire(absl::MakeConstSpan(page.get(), 1)));
  }
  if (facts.has_allocation()) {
    ASSIGN_OR_RETURN(hold->region,
                     connection_->Map(facts.allocation(), hold->device, id, interruption));
  }
  Buffer buffer =
      Access::MakeBuffer(Access::MakeArray(hold->data(), std::move(layout), hold->device, hold));
  Access::SetLabel(buffer, facts.name(), facts.version(), FromWire(facts.metadata()));
  facts.clear_metadata();
  return buffer;
}

Hold::~Hold() {
  if (IsForked()) {
    // The hold and the mapping are the parent's.
    Abandon(std::move(region));
  } else if (exposed && region != nullptr) {
    session->connection().ReleaseAfterWork(id, std::move(region), device, release_stream);
  } else {
    region.reset();
    session->connection().Release(id);
  }
}

absl::Status DescribeSource(const Buffer& buffer, const Session& session, v1::Source& out) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  const Hold& hold = Hold::Of(buffer);
  const bool survives =
      hold.durable && hold.session->address().folder() == session.address().folder();
  if (hold.session->connection().daemon_id() != session.connection().daemon_id() && !survives) {
    if (!hold.session->connection().IsAliveNow())
      return Unavailable("the buffer's daemon has stopped");
    return Invalid("the buffer is from the daemon at ", Quote(hold.session->address().folder()),
                   "; use put to copy it to this one");
  }
  out.set_id(hold.facts.id());
  ToWire(buffer.layout(), *out.mutable_layout());
  return absl::OkStatus();
}

absl::StatusOr<double> TimeoutToWire(absl::Duration timeout) {
  const double seconds = absl::ToDoubleSeconds(timeout);
  RETURN_IF_ERROR(TimeoutFromWire(seconds).status());
  return seconds;
}

}  // namespace bufsrv::internal
