#include "client/cpp/buffer/hold.h"

#include "absl/functional/function_ref.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {
namespace {

// Makes a Buffer of the reply to a request.
absl::StatusOr<Buffer> MapReply(Session& session, uint64_t request,
                                absl::StatusOr<v1::Buffer> reply,
                                const Interruption& interruption) {
  // Made first, so that every failure releases it: the daemon may have granted an interrupted call.
  auto hold = std::make_shared<Hold>(session.shared_from_this(), request);
  RETURN_IF_ERROR(reply.status());
  ASSIGN_OR_RETURN(hold->device, DeviceFromWire(reply->device()));
  ASSIGN_OR_RETURN(Layout layout, FromWire(reply->layout()));
  hold->buffer_id = reply->id();
  hold->nbytes = layout.nbytes();
  hold->is_bundle = reply->has_arrays();
  if (reply->has_contents()) {
    ASSIGN_OR_RETURN(hold->table, TableFromWire(absl::MakeConstSpan(&reply->contents(), 1)));
  }
  if (reply->has_allocation()) {
    ASSIGN_OR_RETURN(hold->region, session.mappings().Map(reply->allocation(), hold->device,
                                                          request, interruption));
    hold->offset = static_cast<int64_t>(reply->allocation_offset());
    hold->allocation_size = static_cast<int64_t>(reply->allocation().size());
  }
  return MakeBuffer(
      hold->data(), std::move(layout), hold->device, hold,
      {reply->name(), reply->version(), FromWire(reply->metadata()), reply->durable()});
}

template <typename Request>
absl::StatusOr<Buffer> ByRpc(Session& session, Session::Method<Request, v1::Buffer> method,
                             Request& request, const Interruption& interruption) {
  const uint64_t id = session.NewRequest(*request.mutable_holder());
  return MapReply(session, id, session.Ask(method, request, interruption), interruption);
}

// `request` lies in `message`.
template <typename Request>
absl::StatusOr<Buffer> ByShortcutOrRpc(Session& session,
                                       Session::Method<Request, v1::Buffer> method,
                                       Request& request, const v1::SessionMessage& message,
                                       const Interruption& interruption) {
  const uint64_t id = session.NewRequest(*request.mutable_holder());
  const auto ask = [&]() -> absl::StatusOr<v1::Buffer> {
    ASSIGN_OR_RETURN(v1::SessionMessage::Reply reply,
                     session.TryShortcut(id, message, interruption));
    if (reply.has_buffer()) return std::move(*reply.mutable_buffer());
    return session.Ask(method, request, interruption);
  };
  return MapReply(session, id, ask(), interruption);
}

// Runs a request for new memory. Memory that the caller has dropped is as good as free, though its
// release may still wait for GPU work. So if there is no room, this waits for those releases and
// tries again. It does not wait for ever, since that work may depend on the caller.
absl::StatusOr<Buffer> RetryAfterReleases(Session& session,
                                          absl::FunctionRef<absl::StatusOr<Buffer>()> request,
                                          const Interruption& interruption) {
  const bool had_delayed = session.SendDueReleases();
  absl::StatusOr<Buffer> buffer = request();
  if (!had_delayed || !absl::IsResourceExhausted(buffer.status())) return buffer;
  const auto all_sent = [&] { return !session.SendDueReleases(); };
  RETURN_IF_ERROR(WaitUntil(all_sent, kGpuBackoff, interruption, absl::Seconds(5)).status());
  return request();
}

}  // namespace

Hold::~Hold() {
  if (IsForked()) {
    // The hold and the mapping are the parent's.
    Abandon(std::move(region));
  } else if (exposed && region != nullptr) {
    session->ReleaseAfterWork(request, std::move(region), device, release_stream);
  } else {
    region.reset();
    session->connection().Release(request);
  }
}

absl::Status Hold::CheckUsable() const { return CheckNotForked(); }

absl::StatusOr<Buffer> RequestGet(Session& session, v1::GetRequest request,
                                  const Interruption& interruption) {
  v1::SessionMessage message;
  *message.mutable_get() = std::move(request);
  return ByShortcutOrRpc(session, &Stub::AsyncGet, *message.mutable_get(), message, interruption);
}

absl::StatusOr<Buffer> RequestOpen(Session& session, v1::OpenRequest request,
                                   const Interruption& interruption) {
  v1::SessionMessage message;
  *message.mutable_open() = std::move(request);
  return ByShortcutOrRpc(session, &Stub::AsyncOpen, *message.mutable_open(), message, interruption);
}

absl::StatusOr<Buffer> RequestAllocate(Session& session, v1::AllocateRequest request,
                                       const Interruption& interruption) {
  v1::SessionMessage message;
  v1::AllocateRequest& sent = *message.mutable_allocate() = std::move(request);
  const auto allocate = [&] {
    // The pool has neither zeros nor durable memory, so the short cut would only be refused.
    if (sent.zero() || sent.durable()) {
      return ByRpc(session, &Stub::AsyncAllocate, sent, interruption);
    }
    return ByShortcutOrRpc(session, &Stub::AsyncAllocate, sent, message, interruption);
  };
  return RetryAfterReleases(session, allocate, interruption);
}

absl::StatusOr<Buffer> RequestConvert(Session& session,
                                      Session::Method<v1::ConvertRequest, v1::Buffer> method,
                                      v1::ConvertRequest& request,
                                      const Interruption& interruption) {
  const auto convert = [&] { return ByRpc(session, method, request, interruption); };
  return RetryAfterReleases(session, convert, interruption);
}

absl::Status DescribeSource(const Buffer& buffer, const Session& session, v1::Source& out) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  const Hold& hold = Hold::Of(buffer);
  const bool survives =
      buffer.durable() && hold.session->address().folder() == session.address().folder();
  if (hold.session->connection().daemon_id() != session.connection().daemon_id() && !survives) {
    if (!hold.session->connection().IsAliveNow()) {
      return Unavailable("the buffer's daemon has stopped");
    }
    return Invalid("the buffer is from the daemon at ", Quote(hold.session->address().folder()),
                   "; use put to copy it to this one");
  }
  out.set_id(hold.buffer_id);
  ToWire(buffer.layout(), *out.mutable_layout());
  return absl::OkStatus();
}

}  // namespace bufsrv::internal
