#include "client/cpp/buffer/hold.h"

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

}  // namespace

absl::StatusOr<Buffer> MapReply(const std::shared_ptr<Hold>& hold, absl::StatusOr<Reply> reply,
                                const Interruption& interruption, Mapping mapping) {
  Session& session = *hold->session;
  const uint64_t request = hold->request;
  ASSIGN_OR_RETURN(const v1::Buffer described, ParseOne<v1::Buffer>(reply));
  ASSIGN_OR_RETURN(hold->device, DeviceFromWire(described.device()));
  ASSIGN_OR_RETURN(Layout layout, FromWire(described.layout()));
  hold->descriptor = std::move(reply->descriptor);
  hold->buffer_id = described.id();
  hold->nbytes = layout.nbytes();
  hold->end = layout.extent().end;
  hold->is_durable = described.durable();
  hold->is_bundle = described.has_arrays();
  hold->is_evictable = described.evictable();
  hold->table_hash = described.table_hash();
  hold->is_protected = described.readonly();
  hold->is_sealed = described.readonly() && mapping != Mapping::kAsMaker;
  hold->offset = static_cast<int64_t>(described.allocation_offset());
  hold->allocation_size = static_cast<int64_t>(described.allocation().size());
  if (described.has_contents()) {
    ASSIGN_OR_RETURN(hold->table, TableFromWire(absl::MakeConstSpan(&described.contents(), 1)));
  }
  if (described.has_allocation() && mapping != Mapping::kNone) {
    ASSIGN_OR_RETURN(hold->region, session.mappings().Map(described.allocation(), hold->device,
                                                          hold->is_sealed, request, interruption));
  }
  if (described.has_allocation() && mapping == Mapping::kBothWays) {
    ASSIGN_OR_RETURN(hold->readonly_region,
                     session.mappings().MapAgainReadOnly(described.allocation(), hold->device,
                                                         request, interruption));
  }
  AddLiveHold(*hold);
  if (hold->region != nullptr) {
    hold->range.emplace(hold, hold->region->data() + hold->offset, hold->end);
  }
  if (hold->readonly_region != nullptr) {
    hold->readonly_range.emplace(hold, hold->readonly_region->data() + hold->offset, hold->end);
  }
  return MakeBuffer(
      hold->DataFor(*hold), std::move(layout), hold->device, hold,
      {described.name(), described.version(), FromWire(described.metadata()), described.durable()});
}

Hold::~Hold() {  // NOLINT(bugprone-exception-escape): shared_from_this() has an owner
  // Before the release, after which other buffers may have these addresses.
  range.reset();
  readonly_range.reset();
  if (birth.is_inherited()) {
    if (device.is_gpu()) Abandon(std::pair(std::move(region), std::move(readonly_region)));
    DropInherited();
    return;
  }
  RemoveLiveHold(*this);
  readonly_region.reset();  // Its frames have waited for their own work.
  if (exposed && region != nullptr) {
    session->ReleaseAfterWork(request, std::move(region), device, release_stream);
  } else {
    region.reset();
    session->connection().Release(request);
  }
}

absl::Status Hold::CheckUsable() const {
  RETURN_IF_ERROR(CheckNotFromParent(birth, device));
  if (!is_slot || region != nullptr || !birth.is_inherited()) return absl::OkStatus();
  return Unavailable("the slot is the parent process's");
}

absl::Status CheckNotFromParent(const Birth& birth, Device device) {
  if (!device.is_gpu() || !birth.is_inherited()) return absl::OkStatus();
  return Unavailable(
      "the buffer is on a GPU, and CUDA does not survive a fork; start this process with 'spawn' or"
      " 'forkserver'");
}

absl::Status Seal(const Buffer& buffer) {
  const Hold& hold = Hold::Of(buffer);
  if (!hold.is_protected || buffer.readonly()) return absl::OkStatus();
  if (hold.region != nullptr) RETURN_IF_ERROR(hold.region->Protect());
  OwnerOf(buffer)->is_sealed = true;
  return absl::OkStatus();
}

absl::StatusOr<v1::GetRequest> MakeGetRequest(const std::string& name, const GetOptions& options) {
  RETURN_IF_ERROR(CheckName(name));
  RETURN_IF_ERROR(CheckTimeout(options.timeout));
  v1::GetRequest request;
  request.set_name(name);
  request.set_newer_than(options.newer_than);
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  return request;
}

absl::StatusOr<Buffer> RequestBuffer(Session& session, const char* method,
                                     const google::protobuf::MessageLite& request,
                                     v1::Holder& holder, const Interruption& interruption,
                                     Mapping mapping, absl::Span<const Source> sources) {
  const auto operands = sources.empty() ? nullptr : std::make_shared<Operands>(sources, nullptr);
  const auto call = [&] {
    const std::shared_ptr<Hold> hold = NewHold(session, holder);
    return MapReply(hold, session.Call(method, request, interruption, operands), interruption,
                    mapping);
  };
  const bool had_delayed = session.SendDueReleases();
  absl::StatusOr<Buffer> buffer = call();
  if (!had_delayed || !absl::IsResourceExhausted(buffer.status())) return buffer;
  // Memory that the caller has dropped is as good as free, though its release waits for GPU work.
  RETURN_IF_ERROR(session.AwaitDelayedReleases(interruption));
  return call();
}

absl::StatusOr<Buffer> RequestGet(Session& session, v1::GetRequest request,
                                  const Interruption& interruption) {
  // An evicted name may be on its way back when the timeout ends.
  return RequestBuffer(session, "Get", request, *request.mutable_holder(),
                       interruption.ForSlowWork(),
                       request.unmaps_at_release() ? Mapping::kNone : Mapping::kAsHolder);
}

absl::StatusOr<Buffer> RequestSlot(Session& session, uint64_t id, const Interruption& interruption,
                                   Mapping mapping) {
  v1::OpenRequest request;
  request.mutable_source()->set_id(id);
  absl::StatusOr<Buffer> buffer =
      RequestBuffer(session, "Open", request, *request.mutable_holder(), interruption, mapping);
  if (buffer.ok()) Hold::Of(*buffer).is_slot = true;
  return buffer;
}

absl::Status RequestCopy(Session& session, const v1::CopyRequest& request, const Source& src,
                         const Source& dst, const Interruption& interruption) {
  auto operands = std::make_shared<Operands>(absl::MakeConstSpan(&src, 1), &dst);
  return session.Call("Copy", request, interruption, std::move(operands)).status();
}

absl::StatusOr<std::shared_ptr<Session>> SessionBeside(const Buffer& buffer) {
  const Session& own = *Hold::Of(buffer).session;
  return Session::Shared(own.address(), own.connection().daemon_id());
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
