#include "server/rpc/methods.h"

#include <cerrno>

#include "bufsrv/v1/session.pb.h"
#include "common/core/chunks.h"
#include "common/util/status.h"
#include "server/rpc/listener.h"

namespace bufsrv::server {
namespace handlers {
namespace {

// A handler's call, and the service.
struct Context {
  // Attaches the descriptor that `duplicate` gives to the reply. That is closed once it is sent, so
  // it may come from the reserve: a daemon that has run out still shares the memory that it has.
  void Attach(absl::FunctionRef<Fd()> duplicate) const {
    errno = 0;
    Fd descriptor = duplicate();
    if (!descriptor.valid() && errno == EMFILE) UsingReserve([&] { descriptor = duplicate(); });
    call->Attach(std::move(descriptor));
  }
  // Sends a unary call's response, unless that is a failure. Returns its status.
  template <typename Response>
  absl::Status Reply(const absl::StatusOr<Response>& response) const {
    if (response.ok()) call->Write(*response);
    return response.status();
  }
  // The same for a call that has no result but `status`.
  absl::Status Reply(const absl::Status& status) const {
    if (status.ok()) call->Write(v1::DeleteResponse());  // All empty messages are alike.
    return status;
  }
  // The same for a request that may have made a hold, a claim or an endpoint. That is released if
  // the call is cancelled, since the caller's own release may have come too early.
  template <typename Response>
  absl::Status Reply(RequestId id, const absl::StatusOr<Response>& response) const {
    call->cancellation().OnCancel([&store = store, id] { store.Release(id); });
    return Reply(response);
  }

  const Service& service;
  Store& store;
  CallPtr call;
};

// Describes a held array. A small bundle's table goes along, which saves the client a call.
template <typename Held>
absl::StatusOr<v1::Buffer> DescribeHeld(const Held& held, const View& view,
                                        uint64_t known_table = 0) {
  constexpr size_t kMostArrays = 1000;  // More would hold up the other sessions.
  absl::StatusOr<v1::Buffer> buffer(absl::in_place);
  Describe(held, *buffer);
  if (view.is_bundle && buffer->arrays() <= kMostArrays &&
      (known_table == 0 || known_table != buffer->table_hash())) {
    ToWire(*view.block->table(), 0, *buffer->mutable_contents());
  }
  return buffer;
}

absl::StatusOr<v1::PublishResponse> DescribeVersion(const absl::StatusOr<EntryPtr>& entry) {
  RETURN_IF_ERROR(entry.status());
  v1::PublishResponse response;
  response.set_version((*entry)->version);
  return response;
}

// Returns a Done that finishes the call with the array that `id` has been granted.
Done<View> FinishWithView(const Context& context, RequestId id) {
  return [context, id](const absl::StatusOr<View>& view) {
    context.call->Finish(view.ok() ? context.Reply(id, DescribeHeld(*view, *view)) : view.status());
  };
}

kernels::Operand InString(std::string& bytes, const Layout& layout) {
  return {reinterpret_cast<std::byte*>(bytes.data()), layout, Device::Cpu()};
}

absl::StatusOr<NewBuffer> ReadNewBuffer(const v1::AllocateRequest& request) {
  ASSIGN_OR_RETURN(Layout layout, ReadShape(request.dtype(), request.shape()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(request.device()));
  ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutFromWire(request.timeout_seconds()));
  return NewBuffer{{device, std::move(layout), ReadTraits(request)}, request.zero(), timeout};
}

absl::Status Allocate(const Context& context, const v1::AllocateRequest& request) {
  const RequestId id = ReadRequestId(request.holder());
  const Done<View> done = FinishWithView(context, id);
  // Naming a GPU for the first time starts the driver, which only a worker may wait for.
  if (request.device() == "cpu" || context.store.allocator().has_used_a_gpu()) {
    ASSIGN_OR_RETURN(NewBuffer buffer, ReadNewBuffer(request));
    if (context.store.AllocateFromPool(id, std::move(buffer), done)) return absl::OkStatus();
  }
  context.service.post([=] {
    absl::StatusOr<NewBuffer> buffer = ReadNewBuffer(request);
    if (!buffer.ok()) return done(buffer.status());
    context.store.Allocate(id, *std::move(buffer), context.call->cancellation(), done);
  });
  return absl::OkStatus();
}

absl::Status Open(const Context& context, const v1::OpenRequest& request) {
  const RequestId id = ReadRequestId(request.holder());
  context.store.Open(id, request.source(), request.ticket(), context.call->cancellation(),
                     FinishWithView(context, id));
  return absl::OkStatus();
}

absl::Status Get(const Context& context, v1::GetRequest&& message) {
  const RequestId id = ReadRequestId(*message.mutable_holder());  // Only Hold may have none.
  const auto request = std::make_shared<const v1::GetRequest>(std::move(message));
  auto done = [context, request, id](const absl::StatusOr<Granted>& granted) {
    if (!granted.ok()) return context.call->Finish(granted.status());
    const Entry& entry = *granted->entry;
    if (request->unmaps_at_release()) {
      context.Attach([&] { return context.store.holds().DescriptorOf(id); });
    }
    context.call->Finish(
        context.Reply(id, DescribeHeld(entry, entry.view, request->known_table())));
  };
  context.store.Get(request, context.call->cancellation(), std::move(done));
  return absl::OkStatus();
}

absl::Status Hold(const Context& context, const v1::GetRequest& request) {
  if (request.has_holder()) return Invalid("Hold takes no holder");
  const auto done = [context](const absl::StatusOr<Granted>& granted) {
    if (!granted.ok()) return context.call->Finish(granted.status());
    context.call->Write(*DescribeHeld(*granted->entry, granted->entry->view));
    // The callback keeps the call open. Nothing says that the caller's kernels have ended, so a
    // Hold ends as a death does.
    context.call->cancellation().OnCancel(
        [context, session = granted->session] { context.store.EndSession(session); });
  };
  context.store.Get(std::make_shared<v1::GetRequest>(request), context.call->cancellation(), done);
  return absl::OkStatus();
}

absl::Status Share(const Context& context, const v1::ShareRequest& request) {
  context.store.Share(request, context.call->cancellation(), [context](const auto& response) {
    context.call->Finish(context.Reply(response));
  });
  return absl::OkStatus();
}

absl::Status Publish(const Context& context, const v1::PublishRequest& request) {
  // Returns false if it has left the work undone.
  const auto publish = [=](bool unless_durable) {
    const auto entry =
        context.store.Publish(request.source(), request.name(), FromWire(request.metadata()),
                              request.origin(), unless_durable, context.call->session());
    if (entry.ok() && *entry == nullptr) return false;
    context.call->Finish(context.Reply(DescribeVersion(entry)));
    return true;
  };
  if (!publish(/*unless_durable=*/true)) context.service.post([publish] { publish(false); });
  return absl::OkStatus();
}

absl::Status MakeBundle(const Context& context, v1::MakeBundleRequest request) {
  const uint64_t id = request.buffer_id();
  const bool untrusted = request.contents().untrusted();
  std::vector<BundleTable::Entry> entries;
  for (bool has_more = true; has_more;) {
    RETURN_IF_ERROR(AppendPage(request.contents(), entries));
    ASSIGN_OR_RETURN(has_more, context.call->Read(request));
  }
  ASSIGN_OR_RETURN(BundleTable table, BundleTable::Of(std::move(entries)));
  table.set_untrusted(untrusted);
  return context.Reply(context.store.MakeBundle(id, std::move(table)));
}

absl::Status GetContents(const Context& context, const v1::Source& request) {
  ASSIGN_OR_RETURN(View view, context.store.Locate(request));
  if (!view.is_bundle) return Invalid("the source is not a bundle");
  // So that a caller who stops reading holds no buffer.
  const auto table = std::exchange(view.block, nullptr)->table();
  for (size_t index = 0; index < CountPages(*table); ++index) {
    v1::Contents page;
    ToWire(*table, index, page);
    if (!context.call->Write(page)) break;
  }
  return absl::OkStatus();
}

absl::Status Claim(const Context& context, const v1::ClaimRequest& request) {
  ASSIGN_OR_RETURN(const v1::ClaimResponse answer, context.store.Claim(request));
  // A load that finds its version there makes the name new, as one that reads the files does.
  // Returns false if it has left the work undone.
  const auto finish = [=](bool unless_durable) {
    absl::StatusOr<bool> is_done = true;
    if (answer.has_version()) {
      is_done = context.store.catalog().Renew(request.name(), answer.version(), unless_durable);
    }
    if (!is_done.value_or(true)) return false;
    using Response = absl::StatusOr<v1::ClaimResponse>;
    const Response response = is_done.ok() ? Response(answer) : is_done.status();
    context.call->Finish(context.Reply(ReadRequestId(request.holder()), response));
    return true;
  };
  if (!finish(/*unless_durable=*/true)) context.service.post([finish] { finish(false); });
  return absl::OkStatus();
}

absl::Status Delete(const Context& context, const v1::DeleteRequest& request) {
  return context.Reply(context.store.Delete(request.name()));
}

absl::Status DeleteMatching(const Context& context, const v1::DeleteMatchingRequest& request) {
  return context.store.DeleteMatching(
      request, [&](const v1::DeleteMatchingResponse& page) { return context.call->Write(page); });
}

absl::Status Evict(const Context& context, const v1::EvictRequest& request) {
  return context.Reply(context.store.Evict(request.name()));
}

absl::Status List(const Context& context, const v1::ListRequest& request) {
  constexpr size_t kPageEntries = 500;
  for (std::string after;;) {
    const v1::ListResponse page = context.store.List(request.prefix(), after, kPageEntries);
    if (page.entries().empty() || !context.call->Write(page)) return absl::OkStatus();
    after = page.entries().rbegin()->name();
  }
}

absl::Status Stat(const Context& context, const v1::StatRequest& request) {
  return context.Reply(context.store.Stat(request.name()));
}

absl::Status Stats(const Context& context, const v1::StatsRequest& request) {
  constexpr uint32_t kMostShown = 10'000;
  context.call->Write(context.store.GetStats(std::min(request.largest(), kMostShown)));
  return absl::OkStatus();
}

template <bool kStacks>
absl::Status Convert(const Context& context, const v1::ConvertRequest& request) {
  return context.Reply(ReadRequestId(request.holder()), context.store.Convert(request, kStacks));
}

absl::Status Resize(const Context& context, const v1::ResizeRequest& request) {
  return context.Reply(ReadRequestId(request.holder()), context.store.Resize(request));
}

absl::Status Copy(const Context& context, const v1::CopyRequest& request) {
  return context.Reply(context.store.Copy(request));
}

absl::Status Read(const Context& context, const v1::ReadRequest& request) {
  ASSIGN_OR_RETURN(const View view, context.store.Resolve(request.source()));
  RETURN_IF_ERROR(context.store.EnsureMapped(view));
  v1::ReadResponse response;
  Describe(view, *response.mutable_buffer());
  response.mutable_buffer()->clear_allocation();
  return ForEachChunk(view.layout, 1 << 20, [&](const Layout& chunk) -> absl::Status {
    ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(chunk.dtype(), chunk.shape()));
    response.mutable_data()->resize(chunk.nbytes());
    RETURN_IF_ERROR(context.store.CopyBytes(AsOperand({view.block, chunk}),
                                            InString(*response.mutable_data(), dense)));
    const bool is_sent = context.call->Write(response);
    response.clear_buffer();
    return is_sent ? absl::OkStatus() : absl::CancelledError();
  });
}

absl::Status Write(const Context& context, v1::WriteRequest request) {
  if (!request.has_header()) return Invalid("the first message needs a header");
  const v1::WriteRequest::Header header = request.header();
  Metadata metadata = FromWire(header.metadata());
  RETURN_IF_ERROR(CheckName(header.name()));
  RETURN_IF_ERROR(CheckMetadata(metadata));
  ASSIGN_OR_RETURN(const Layout layout, ReadShape(header.dtype(), header.shape()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(header.device()));
  ASSIGN_OR_RETURN(const View view, context.store.MakeBuffer({device, layout}));
  int64_t written = 0;
  for (bool has_more = true; has_more;) {
    std::string& bytes = *request.mutable_data();
    const int64_t start = std::exchange(written, written + std::ssize(bytes));
    if (written > layout.nbytes()) break;
    ASSIGN_OR_RETURN(const Layout run, Layout::Contiguous(DType::kUint8, {std::ssize(bytes)}));
    RETURN_IF_ERROR(
        context.store.CopyBytes(InString(bytes, run), {view.block->data() + start, run, device}));
    ASSIGN_OR_RETURN(has_more, context.call->Read(request));
  }
  if (written != layout.nbytes()) {
    return Invalid(written, " bytes came, and ", DTypeName(layout.dtype()),
                   FormatDims(layout.shape()), " has ", layout.nbytes());
  }
  return context.Reply(DescribeVersion(
      context.store.Publish(ById(view.block->id), header.name(), std::move(metadata))));
}

absl::Status OpenWriter(const Context& context, const v1::OpenWriterRequest& request) {
  ASSIGN_OR_RETURN(const Mode mode, FromWire(request.mode()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(request.device()));
  const auto reset = request.has_reset() ? std::optional(request.reset()) : std::nullopt;
  return context.Reply(ReadRequestId(request.holder()),
                       context.store.channels().OpenWriter({ReadRequestId(request.holder()),
                                                            request.name(), request.slot_bytes(),
                                                            request.slots(), mode, device, reset}));
}

absl::Status Survey(const Context& context, const v1::Holder& request) {
  return context.Reply(context.store.channels().SurveyFor(ReadRequestId(request)));
}

absl::Status ReplaceSlot(const Context& context, const v1::ReplaceSlotRequest& request) {
  return context.Reply(context.store.channels().ReplaceSlot(
      ReadRequestId(request.holder()), request.slot(), request.old_buffer_id()));
}

absl::Status ListChannels(const Context& context, const v1::ListRequest& request) {
  for (const v1::Channel& channel : context.store.channels().List(request.prefix())) {
    if (!context.call->Write(channel)) break;
  }
  return absl::OkStatus();
}

absl::Status ListServices(const Context& context, const v1::ListRequest& request) {
  for (const v1::Service& service : context.store.services().List(request.prefix())) {
    if (!context.call->Write(service)) break;
  }
  return absl::OkStatus();
}

absl::Status Stop(const Context& context, const v1::StopRequest& /*request*/) {
  context.service.stop();
  return context.Reply(absl::OkStatus());
}

// The methods that only the session socket has: see session.proto.

absl::Status Map(const Context& context, const v1::Holder& request) {
  context.Attach([&] { return context.store.holds().DescriptorOf(ReadRequestId(request)); });
  return absl::OkStatus();
}

absl::Status MapPage(const Context& context, const v1::MapPageRequest& request) {
  context.Attach([&] { return context.store.channels().DescriptorOf(request.page()); });
  return absl::OkStatus();
}

absl::Status OpenReader(const Context& context, const v1::OpenReaderRequest& request) {
  context.store.channels().OpenReader(
      ReadRequestId(request.holder()), request.name(), request.wait(),
      [context](const auto& endpoint) { context.call->Finish(context.Reply(endpoint)); });
  return absl::OkStatus();
}

absl::Status Join(const Context& context, const v1::JoinRequest& request) {
  Services& services = context.store.services();
  const RequestId id = ReadRequestId(request.holder());
  RETURN_IF_ERROR(context.Reply(id, services.Join(id, request.name(), request.is_replica())));
  context.Attach([&] { return services.DescriptorOf(id); });
  return absl::OkStatus();
}

struct Method {
  enum Runs : uint8_t {
    kAtOnce,    // on the thread that has read the call
    kOnWorker,  // It may wait for the GPU, the keeper or its caller, or take long.
    // It starts at once. Unless it returns a failure, it finishes the call itself: now, on a
    // worker, or when what it has parked the call for comes.
    kMayPark,
  };

  template <typename Request>
  Method(Runs runs, absl::Status (*handler)(const Context&, Request), bool is_counted = true)
      : runs(runs),
        is_counted(is_counted),
        handle([handler](const Context& context) -> absl::Status {
          std::decay_t<Request> request;
          ASSIGN_OR_RETURN(const bool has_request, context.call->Read(request));
          return has_request ? handler(context, std::move(request))
                             : Invalid("the call needs a message");
        }) {}

  Runs runs;
  bool is_counted;  // in the metrics
  std::function<absl::Status(const Context&)> handle;
};

const absl::flat_hash_map<std::string, Method>& Table() {
  static const auto* const table = new absl::flat_hash_map<std::string, Method>{
      {"Join", {Method::kAtOnce, Join}},
      {"Map", {Method::kAtOnce, Map, /*is_counted=*/false}},
      {"MapPage", {Method::kAtOnce, MapPage, /*is_counted=*/false}},
      {"Stop", {Method::kAtOnce, Stop}},
      {"Survey", {Method::kAtOnce, Survey}},
      {"Allocate", {Method::kMayPark, Allocate}},
      {"Claim", {Method::kMayPark, Claim}},
      {"Get", {Method::kMayPark, Get, /*is_counted=*/false}},
      {"Hold", {Method::kMayPark, Hold, /*is_counted=*/false}},
      {"Open", {Method::kMayPark, Open}},
      {"OpenReader", {Method::kMayPark, OpenReader, /*is_counted=*/false}},
      {"Publish", {Method::kMayPark, Publish}},
      {"Share", {Method::kMayPark, Share}},
      {"Convert", {Method::kOnWorker, Convert<false>}},
      {"Copy", {Method::kOnWorker, Copy}},
      {"Delete", {Method::kOnWorker, Delete}},
      {"DeleteMatching", {Method::kOnWorker, DeleteMatching}},
      {"Evict", {Method::kOnWorker, Evict}},
      {"GetContents", {Method::kOnWorker, GetContents}},
      {"List", {Method::kOnWorker, List}},
      {"ListChannels", {Method::kOnWorker, ListChannels}},
      {"ListServices", {Method::kOnWorker, ListServices}},
      {"MakeBundle", {Method::kOnWorker, MakeBundle}},
      {"OpenWriter", {Method::kOnWorker, OpenWriter}},
      {"Read", {Method::kOnWorker, Read}},
      {"ReplaceSlot", {Method::kOnWorker, ReplaceSlot}},
      {"Resize", {Method::kOnWorker, Resize}},
      {"Stack", {Method::kOnWorker, Convert<true>}},
      {"Stat", {Method::kOnWorker, Stat}},
      {"Stats", {Method::kOnWorker, Stats}},
      {"Write", {Method::kOnWorker, Write}},
  };
  return *table;
}

}  // namespace
}  // namespace handlers

void StartMethod(const Service& service, const std::string& method, const CallPtr& call) {
  using handlers::Method;
  const auto found = handlers::Table().find(method);
  if (found == handlers::Table().end()) {
    return call->Finish(absl::UnimplementedError("there is no method " + Quote(method)));
  }
  if (!found->second.is_counted) call->LeaveUncounted();
  const auto run = [&entry = found->second,
                    context = handlers::Context{service, service.store, call}] {
    const absl::Status status = entry.handle(context);
    if (!status.ok() || entry.runs != Method::kMayPark) context.call->Finish(status);
  };
  found->second.runs == Method::kOnWorker ? service.post(run) : run();
}

}  // namespace bufsrv::server
