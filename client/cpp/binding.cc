#include "client/cpp/binding.h"

#include <vector>

#include "client/cpp/binding_calls.h"
#include "client/cpp/buffer/claim.h"
#include "client/cpp/buffer/follower.h"
#include "client/cpp/buffer/hold.h"
#include "client/cpp/buffer/put.h"
#include "client/cpp/buffer/sharing.h"
#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/writer.h"
#include "client/cpp/client_impl.h"
#include "common/wire/messages.h"

namespace bufsrv::binding {
namespace {

using internal::Access;
using internal::OwnerOf;
using internal::UnackedFrames;

internal::WriterImpl& ImplOf(const Writer& writer) { return *(writer.*Access::kWriterImpl); }
internal::ReaderImpl& ImplOf(const Reader& reader) { return *(reader.*Access::kReaderImpl); }
internal::Endpoint& ImplOf(AnyEndpoint endpoint) {
  return std::visit([](auto* either) -> internal::Endpoint& { return ImplOf(*either); }, endpoint);
}

// Puts `source`, which lies in `memory`, into the same daemon and onto the same device.
template <typename Source>
absl::StatusOr<Stored> PutBeside(const Buffer& memory, const Source& source) {
  return Doing("deepcopy", [&]() -> absl::StatusOr<Stored> {
    RETURN_IF_ERROR(memory.CheckUsable());
    ASSIGN_OR_RETURN(const auto session, internal::SessionBeside(memory));
    return Put(*session, source, {.device = memory.device(), .metadata = memory.metadata()},
               internal::Interruption());
  });
}

}  // namespace

void SetHooks(const internal::Hooks& hooks) { internal::hooks() = hooks; }

Target TargetOf(const Client& client, std::string name, bool trusted) {
  using internal::Pickles;
  return (client.*Access::kClientImpl)
      ->TargetAt(std::move(name), trusted ? Pickles::kTrusted : Pickles::kIfDaemonIsPrivate);
}

absl::StatusOr<Client> MakeUnconnected(const ConnectOptions& options) {
  return Access::ClientImpl::Make(options);
}

void CancelOpen(AnyEndpoint endpoint) { ImplOf(endpoint).End(EndReason::kOpenCancelled); }

absl::Status CloseWell(AnyEndpoint endpoint) {
  internal::Endpoint& impl = ImplOf(endpoint);
  return impl.Named("close", impl.CloseWell());
}

std::optional<int> CountReaders(const Writer& writer) {
  const internal::WriterImpl& impl = ImplOf(writer);
  if (impl.is_inherited() || impl.ended()) return std::nullopt;
  return impl.CountReaders();
}

bool IsQueue(const Reader& reader) { return ImplOf(reader).unacked() != nullptr; }

absl::StatusOr<std::optional<Frame>> Receive(const Reader& reader, const RecvOptions& options,
                                             RecvMode mode, uint64_t loop) {
  using Result = absl::StatusOr<std::optional<Frame>>;
  internal::ReaderImpl& impl = ImplOf(reader);
  Result frame = mode == RecvMode::kWait
                     ? Result(reader.Recv(options))
                     : impl.Named("recv", impl.TryRecv(options.stream, mode == RecvMode::kTry));
  if (loop == 0) return frame;
  // A lost writer is no failure of the loop, so the loop's frames so far must not return for it.
  if (absl::IsAborted(frame.status())) impl.unacked()->ForgetLoop(loop);
  if (frame.ok() && *frame) internal::DeliveryOf(**frame)->loop = loop;
  return frame;
}

void EndLoop(const Reader& reader, uint64_t loop, bool failed) {
  internal::ReaderImpl& impl = ImplOf(reader);
  if (impl.is_inherited() || impl.unacked()->NewestOf(loop) == nullptr) return;
  failed ? impl.unacked()->FailLoop(loop) : impl.BecomeIdle();
}

void ForceReady(const Reader& reader, bool forced) { ImplOf(reader).ForceReady(forced); }

void ExpectClose(const Buffer& frame) {
  if (const auto delivery = internal::DeliveryOf(frame)) delivery->unacked->NoteExplicitClosing();
}

void CloseFrame(Buffer& frame, Stream stream, FrameOutcome outcome) {
  internal::CloseFrame(frame, stream, outcome);
}

absl::Status Acknowledge(Buffer& frame) {
  RETURN_IF_ERROR(Annotate("acknowledge", internal::CheckCanAcknowledge(frame)));
  internal::CloseFrame(frame, {}, FrameOutcome::kDone);
  return absl::OkStatus();
}

void SetReleaseStream(const Buffer& frame, Stream stream, std::shared_ptr<void> owner) {
  if (OwnerOf(frame) == nullptr) return;
  OwnerOf(frame)->release_stream = stream;
  OwnerOf(frame)->stream_owner = std::move(owner);
}

void SettleFramesAtExit(bool failed, bool all) { UnackedFrames::SettleAtExit(failed, all); }

absl::StatusOr<std::shared_ptr<void>> WhenReady(AnyEndpoint endpoint, Notify notify) {
  struct Wait {
    std::shared_ptr<internal::Endpoint> impl;
    std::optional<internal::ReaderImpl::Waiting> waiting;
    std::optional<internal::Watch> watch;
  };
  auto wait = std::make_shared<Wait>(ImplOf(endpoint).shared_from_this());
  if (auto* reader = std::get_if<const Reader*>(&endpoint)) wait->waiting.emplace(ImplOf(**reader));
  ASSIGN_OR_RETURN(internal::Watch watch, wait->impl->WhenReady(std::move(notify)));
  wait->watch.emplace(std::move(watch));
  return wait;
}

absl::StatusOr<FinishGet> StartGet(const Client& client, const std::string& name,
                                   const GetOptions& options, Notify notify, bool may_connect) {
  const auto impl = client.*Access::kClientImpl;
  const auto start = [&](internal::Session& session,
                         const internal::Interruption& in_time) -> absl::StatusOr<FinishGet> {
    ASSIGN_OR_RETURN(v1::GetRequest request, internal::MakeGetRequest(name, options));
    // A pair destroys its second first, and a cancellation must precede the release.
    using Pending =
        std::pair<std::shared_ptr<internal::Hold>, std::unique_ptr<internal::PendingCall>>;
    const auto pending =
        std::make_shared<Pending>(NewHold(session, *request.mutable_holder()), nullptr);
    ASSIGN_OR_RETURN(pending->second, internal::PendingCall::Start(session.shared_connection(),
                                                                   "Get", {&request}, notify));
    // `impl` keeps what `in_time` points to.
    return [impl, pending, in_time] {
      return Doing("get", [&]() -> absl::StatusOr<Stored> {
        const auto [hold, call] = std::move(*pending);
        RETURN_IF_ERROR(in_time.Check());
        ASSIGN_OR_RETURN(Buffer buffer, MapReply(hold, call->Finish(in_time.ForSlowWork()), in_time,
                                                 internal::Mapping::kAsHolder));
        return internal::Complete(std::move(buffer), in_time);
      });
    };
  };
  if (may_connect) return impl->Run("get", options.timeout, start);
  const std::shared_ptr<internal::Session> session = impl->CurrentIfAlive();
  if (session == nullptr) return FinishGet();
  return Annotate("get", start(*session, impl->interruption().ForCall(options.timeout)));
}

absl::Status FollowWork(Device device, Stream producer, Stream consumer) {
  ASSIGN_OR_RETURN(const internal::Fence fence, internal::Fence::Mark(device, producer));
  return consumer ? fence.Precede(device, *consumer) : fence.Wait({});
}

absl::StatusOr<Stored> Duplicate(const Stored& stored) {
  if (const auto* buffer = std::get_if<Buffer>(&stored)) return PutBeside(*buffer, *buffer);
  const auto& bundle = std::get<Bundle>(stored);
  KeyedArrays arrays;
  for (size_t index = 0; index < bundle.size(); ++index) {
    ASSIGN_OR_RETURN(Buffer array, Annotate("deepcopy", bundle.Get(bundle.key(index))));
    arrays.emplace_back(bundle.key(index), std::move(array));
  }
  return PutBeside(bundle.bytes(), arrays);
}

Snapshot SnapshotOf(const Buffer& buffer) {
  const auto label = internal::LabelOf(buffer);
  const internal::Follower* const follower = internal::FollowerOf(buffer);
  return {{label, &label->metadata}, follower != nullptr && follower->is_asleep()};
}

absl::StatusOr<std::string> ReadFinished(const Array& array) {
  RETURN_IF_ERROR(array.CheckUsable());
  return internal::ReadBytes(internal::AsOperand(array));
}

std::shared_ptr<void>* AttachmentOf(const Array& array) {
  internal::Follower* const follower = internal::FollowerOf(array);
  return follower != nullptr ? &follower->attachment : nullptr;
}

absl::StatusOr<bool> Refresh(const Buffer& buffer, absl::Duration timeout,
                             const VersionCheck& check) {
  return internal::AsFollower("refresh", buffer,
                              [&](auto& follower) { return follower.Refresh(timeout, check); });
}

absl::Status Wake(const Buffer& buffer, absl::Duration timeout, const VersionCheck& check) {
  return internal::AsFollower("wake", buffer,
                              [&](auto& follower) { return follower.Wake(timeout, check); });
}

absl::StatusOr<ClaimAnswer> Claim(const Client& client, const std::string& name, int64_t note) {
  const auto impl = client.*Access::kClientImpl;
  return impl->Run("claim", [&](internal::Session& session) -> absl::StatusOr<ClaimAnswer> {
    auto claim = std::make_shared<internal::Claim>(session);
    v1::ClaimRequest request;
    request.set_name(name);
    request.set_note(note);
    ASSIGN_OR_RETURN(const v1::ClaimResponse answer, claim->Ask(request, impl->interruption()));
    return ClaimAnswer{answer.granted() ? std::move(claim) : nullptr, answer.note()};
  });
}

absl::StatusOr<Gathered> Gather(const char* operation, const Client& client,
                                absl::Span<const Wanted> arrays, const AllocateOptions& options) {
  const auto gather = [&](internal::Session& session, const internal::Interruption& in_time) {
    return internal::Gather(session, arrays, options, in_time);
  };
  return (client.*Access::kClientImpl)->Run(operation, options.timeout, gather);
}

absl::StatusOr<Gathered> Gather(const char* operation, const FoundMemory& beside,
                                absl::Span<const Wanted> arrays, const AllocateOptions& options) {
  return Doing(operation, [&]() -> absl::StatusOr<Gathered> {
    ASSIGN_OR_RETURN(const auto session, beside.FindSession());
    return internal::Gather(*session, arrays, options, internal::Interruption());
  });
}

absl::StatusOr<Buffer> ViewWithin(const Buffer& bytes, Layout layout) {
  if (const auto [begin, end] = layout.extent(); begin < 0 || end > bytes.nbytes()) {
    return Invalid("the view covers bytes ", begin, " to ", end, " of ", bytes.nbytes());
  }
  return internal::WithLayout(bytes, std::move(layout));
}

absl::StatusOr<Bundle> EmptyBundle(const Client& client, absl::Span<const PlacedField> fields,
                                   const AllocateOptions& options) {
  std::vector<BundleTable::Entry> entries;
  entries.reserve(fields.size());
  for (const auto& [field, offset] : fields) {
    ASSIGN_OR_RETURN(BundleTable::Entry entry,
                     BundleTable::Place(field.key, field.shape, field.dtype, offset));
    entries.push_back(std::move(entry));
  }
  const auto allocate = [&](internal::Session& session, const internal::Interruption& in_time) {
    return Allocate(session, BundleTable::Of(std::move(entries)), options, /*zero=*/false, in_time);
  };
  return (client.*Access::kClientImpl)->Run("empty", options.timeout, allocate);
}

absl::StatusOr<Transferable> MapForTransfer(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  const internal::Hold& hold = internal::Hold::Of(buffer);
  if (hold.region == nullptr) return Transferable{buffer, 0, 0};
  const int64_t bytes = hold.allocation_size;
  if (!hold.is_protected) {
    return Transferable{buffer, reinterpret_cast<uintptr_t>(hold.region->data()), bytes};
  }
  struct SecondMapping {
    Buffer buffer;
    std::unique_ptr<Region> region;  // unmapped before the buffer is released
  };
  const auto kept = std::make_shared<SecondMapping>(SecondMapping{buffer, nullptr});
  ASSIGN_OR_RETURN(Fd descriptor,
                   RequestDescriptor(hold.session->shared_connection(), hold.request, {}));
  ASSIGN_OR_RETURN(kept->region,
                   MapByDescriptor(hold.device, std::move(descriptor), bytes, /*readonly=*/false));
  std::byte* const start = kept->region->data();
  ASSIGN_OR_RETURN(Array array,
                   Array::Wrap(start + hold.offset, buffer.layout(), hold.device, kept));
  return Transferable{std::move(array), reinterpret_cast<uintptr_t>(start), bytes};
}

absl::Status Seal(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  return internal::Seal(buffer);
}

absl::StatusOr<std::string> AddressOf(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  return internal::Hold::Of(buffer).session->address().folder();
}

void SetLabel(Buffer& buffer, std::string name, uint64_t version, Metadata metadata) {
  internal::SetLabel(buffer, std::move(name), version, std::move(metadata));
}

absl::StatusOr<std::string> PlaceOf(Device device) { return DeviceToWire(device); }

absl::StatusOr<Device> DeviceAt(const std::string& place) { return DeviceFromWire(place); }

}  // namespace bufsrv::binding
