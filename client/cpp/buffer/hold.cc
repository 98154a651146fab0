#include "client/cpp/buffer/hold.h"

#include "absl/functional/function_ref.h"
#include "client/cpp/buffer/live_holds.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {
namespace {

// What a request in the daemon reads and writes.
struct Operands {
  Operands(absl::Span<const Source> sources, const Source* destination) {
    for (const Source& source : sources) {
      if (const auto* buffer = std::get_if<Buffer>(&source)) read.push_back(OwnerOf(*buffer));
    }
    if (const auto* buffer = std::get_if<Buffer>(destination)) written = OwnerOf(*buffer);
    if (written != nullptr) ++written->daemon_writes;
  }
  Operands(Operands&&) = delete;
  ~Operands() {
    if (written != nullptr) --written->daemon_writes;
  }

  std::vector<std::shared_ptr<Owner>> read;
  std::shared_ptr<Owner> written;
};

// `request` lies in `message`.
template <typename Request>
absl::StatusOr<Buffer> ByShortcutOrRpc(Session& session, rpc::Unary<Request, v1::Buffer> method,
                                       Request& request, const v1::SessionMessage& message,
                                       const Interruption& interruption,
                                       Mapping mapping = Mapping::kAsHolder) {
  const uint64_t id = session.NewRequest(*request.mutable_holder());
  Fd descriptor;
  const auto ask = [&]() -> absl::StatusOr<v1::Buffer> {
    ASSIGN_OR_RETURN(Connection::Reply reply, session.TryShortcut(id, message, interruption));
    descriptor = std::move(reply.descriptor);
    if (reply.message.has_buffer()) return std::move(*reply.message.mutable_buffer());
    return session.Ask(method, request, interruption);
  };
  absl::StatusOr<Buffer> buffer = MapReply(session, id, ask(), interruption, mapping);
  if (buffer.ok()) Hold::OfReply(*buffer).descriptor = std::move(descriptor);
  return buffer;
}

// Runs a request that may need new memory. Memory that the caller has dropped is as good as free,
// though its release may still wait for GPU work. So if there is no room, this waits for those
// releases and tries again.
absl::StatusOr<Buffer> RetryAfterReleases(Session& session,
                                          absl::FunctionRef<absl::StatusOr<Buffer>()> request,
                                          const Interruption& interruption) {
  const bool had_delayed = session.SendDueReleases();
  absl::StatusOr<Buffer> buffer = request();
  if (!had_delayed || !absl::IsResourceExhausted(buffer.status())) return buffer;
  RETURN_IF_ERROR(session.AwaitDelayedReleases(interruption));
  return request();
}

// Has the daemon's kernels make a new buffer from `sources`, which `request` describes.
template <typename Request>
absl::StatusOr<Buffer> RequestResult(Session& session, rpc::Unary<Request, v1::Buffer> method,
                                     Request& request, absl::Span<const Source> sources,
                                     const Interruption& interruption) {
  const auto operands = std::make_shared<Operands>(sources, nullptr);
  const auto convert = [&] {
    const uint64_t id = session.NewRequest(*request.mutable_holder());
    return MapReply(session, id, session.AskAbout(operands, method, request, interruption),
                    interruption);
  };
  return RetryAfterReleases(session, convert, interruption);
}

}  // namespace

Hold::Hold(std::shared_ptr<Session> session, uint64_t request)
    : session(std::move(session)), request(request) {
  LiveHolds::Get().Add(*this, this->session->connection(), request);
}

Hold::~Hold() {
  if (birth.is_inherited()) {
    // The hold and the mapping are the parent's.
    Abandon(std::move(region));
    Abandon(std::move(readonly_region));
    return;
  }
  readonly_region.reset();  // Its frames have waited for their own work.
  LiveHolds::Get().Remove(*this);
  if (IsWithAChild() && !is_slot) Retire();
  if (exposed && region != nullptr) {
    session->ReleaseAfterWork(request, std::move(region), device, release_stream);
  } else {
    region.reset();
    session->connection().Release(request);
  }
}

absl::Status Hold::CheckUsable() const { return CheckNotFromParent(birth, device); }

absl::Status CheckNotFromParent(const Birth& birth, Device device) {
  if (!device.is_gpu() || !birth.is_inherited()) return absl::OkStatus();
  return Unavailable(
      "the buffer is on a GPU, and CUDA does not survive a fork; start this process with 'spawn' or"
      " 'forkserver'");
}

void Hold::Retire() const {
  v1::SessionMessage message;
  message.set_retire(request);
  session->connection().Send(message);
}

absl::Status Seal(const Buffer& buffer) {
  const Hold& hold = Hold::Of(buffer);
  if (!hold.is_protected || buffer.readonly()) return absl::OkStatus();
  if (hold.region != nullptr) RETURN_IF_ERROR(hold.region->Protect());
  OwnerOf(buffer)->is_sealed = true;
  return absl::OkStatus();
}

absl::StatusOr<Buffer> MapReply(Session& session, uint64_t request,
                                absl::StatusOr<v1::Buffer> reply, const Interruption& interruption,
                                Mapping mapping) {
  // Made first, so that every failure releases it: the daemon may have granted an interrupted call.
  auto hold = std::make_shared<Hold>(session.shared_from_this(), request);
  RETURN_IF_ERROR(reply.status());
  ASSIGN_OR_RETURN(hold->device, DeviceFromWire(reply->device()));
  ASSIGN_OR_RETURN(Layout layout, FromWire(reply->layout()));
  hold->buffer_id = reply->id();
  hold->nbytes = layout.nbytes();
  hold->is_bundle = reply->has_arrays();
  hold->table_hash = reply->table_hash();
  hold->is_protected = reply->readonly();
  hold->is_sealed = reply->readonly() && mapping != Mapping::kAsMaker;
  hold->offset = static_cast<int64_t>(reply->allocation_offset());
  hold->allocation_size = static_cast<int64_t>(reply->allocation().size());
  if (reply->has_contents()) {
    ASSIGN_OR_RETURN(hold->table, TableFromWire(absl::MakeConstSpan(&reply->contents(), 1)));
  }
  if (reply->has_allocation() && mapping != Mapping::kNone) {
    ASSIGN_OR_RETURN(hold->region, session.mappings().Map(reply->allocation(), hold->device,
                                                          hold->is_sealed, request, interruption));
  }
  if (reply->has_allocation() && mapping == Mapping::kBothWays) {
    ASSIGN_OR_RETURN(hold->readonly_region,
                     session.mappings().MapAgainReadOnly(reply->allocation(), hold->device, request,
                                                         interruption));
  }
  return MakeBuffer(
      hold->DataFor(*hold), std::move(layout), hold->device, hold,
      {reply->name(), reply->version(), FromWire(reply->metadata()), reply->durable()});
}

absl::StatusOr<Buffer> RequestGet(Session& session, v1::GetRequest request,
                                  const Interruption& interruption) {
  v1::SessionMessage message;
  v1::GetRequest& sent = *message.mutable_get() = std::move(request);
  const Mapping mapping = sent.unmaps_at_release() ? Mapping::kNone : Mapping::kAsHolder;
  // An evicted name may be on its way back when the timeout ends.
  const Interruption slowly = interruption.ForSlowWork();
  const auto get = [&] {
    return ByShortcutOrRpc(session, rpc::kGet, sent, message, slowly, mapping);
  };
  return RetryAfterReleases(session, get, interruption);
}

absl::StatusOr<Buffer> RequestOpen(Session& session, v1::OpenRequest request,
                                   const Interruption& interruption, Mapping mapping) {
  v1::SessionMessage message;
  *message.mutable_open() = std::move(request);
  return ByShortcutOrRpc(session, rpc::kOpen, *message.mutable_open(), message, interruption,
                         mapping);
}

absl::StatusOr<Buffer> RequestAllocate(Session& session, v1::AllocateRequest request,
                                       const Interruption& interruption) {
  v1::SessionMessage message;
  v1::AllocateRequest& sent = *message.mutable_allocate() = std::move(request);
  const Interruption slowly = interruption.ForSlowWork();
  const auto allocate = [&] {
    // The pool has no zeros, durable or read-only memory, so the short cut would only be refused.
    if (!sent.zero() && !sent.durable() && !sent.readonly()) {
      return ByShortcutOrRpc(session, rpc::kAllocate, sent, message, slowly);
    }
    const uint64_t id = session.NewRequest(*sent.mutable_holder());
    return MapReply(session, id, session.Ask(rpc::kAllocate, sent, slowly), slowly,
                    Mapping::kAsMaker);
  };
  return RetryAfterReleases(session, allocate, interruption);
}

absl::StatusOr<Buffer> RequestConvert(Session& session,
                                      rpc::Unary<v1::ConvertRequest, v1::Buffer> method,
                                      v1::ConvertRequest& request, absl::Span<const Source> sources,
                                      const Interruption& interruption) {
  return RequestResult(session, method, request, sources, interruption);
}

absl::StatusOr<Buffer> RequestResize(Session& session, v1::ResizeRequest& request,
                                     absl::Span<const Source> sources,
                                     const Interruption& interruption) {
  return RequestResult(session, rpc::kResize, request, sources, interruption);
}

absl::Status RequestCopy(Session& session, const v1::CopyRequest& request, const Source& src,
                         const Source& dst, const Interruption& interruption) {
  auto operands = std::make_shared<Operands>(absl::MakeConstSpan(&src, 1), &dst);
  return session.AskAbout(std::move(operands), rpc::kCopy, request, interruption).status();
}

absl::Status DescribeSource(const Buffer& buffer, const Session& session, v1::Source& out) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  const Hold& hold = Hold::Of(buffer);
  if (hold.session->connection().daemon_id() != session.connection().daemon_id()) {
    const std::string& folder = hold.session->address().folder();
    const bool same_folder = folder == session.address().folder();
    const Connection& own = hold.session->connection();
    if (own.is_inherited() ? !same_folder : own.IsAliveNow()) {
      return Invalid("the buffer is from ", same_folder ? "another" : "the", " daemon at ",
                     Quote(folder), "; use put to copy it to this one");
    }
    if (!buffer.durable() || !same_folder) return Unavailable("the buffer's daemon has stopped");
  }
  out.set_id(hold.buffer_id);
  ToWire(buffer.layout(), *out.mutable_layout());
  return absl::OkStatus();
}

}  // namespace bufsrv::internal
