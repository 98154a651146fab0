#include "server/rpc/methods.h"

#include "common/core/chunks.h"
#include "common/util/status.h"
#include "server/rpc/messages.h"

namespace bufsrv::server {
namespace handlers {
namespace {

// A handler's call, and the service.
struct Context : Service {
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
  absl::Status Reply(const v1::Holder& holder, const absl::StatusOr<Response>& response) const {
    call->cancellation().OnCancel(
        [&store = store, id = ReadRequestId(holder)] { store.Release(id); });
    return Reply(response);
  }

  CallPtr call;
};

// Describes a held array. A small bundle's table goes along, which saves the client a call.
template <typename Held>
v1::Buffer DescribeHeld(const Held& held, const View& view, uint64_t known_table = 0) {
  constexpr size_t kMostArrays = 1000;  // More would hold up the other sessions.
  v1::Buffer buffer;
  Describe(held, buffer);
  if (view.is_bundle && buffer.arrays() <= kMostArrays &&
      (known_table == 0 || known_table != buffer.table_hash())) {
    ToWire(*view.block->table(), 0, *buffer.mutable_contents());
  }
  return buffer;
}

absl::StatusOr<v1::Buffer> DescribeResult(const absl::StatusOr<EntryPtr>& result,
                                          const Target& target) {
  RETURN_IF_ERROR(result.status());
  v1::Buffer buffer;
  Describe(**result, buffer);
  // Without a hold, nothing would keep the allocation's handle valid.
  if (!target.request) buffer.clear_allocation();
  return buffer;
}

absl::StatusOr<v1::PublishResponse> DescribeVersion(const absl::StatusOr<EntryPtr>& entry) {
  RETURN_IF_ERROR(entry.status());
  v1::PublishResponse response;
  response.set_version((*entry)->version);
  return response;
}

// Returns a Done that finishes the call with the array that `holder` has been granted.
Done<View> FinishWithView(const Context& context, const v1::Holder& holder) {
  return [context, holder](const absl::StatusOr<View>& view) {
    context.call->Finish(view.ok() ? context.Reply<v1::Buffer>(holder, DescribeHeld(*view, *view))
                                   : view.status());
  };
}

kernels::Operand InString(std::string& bytes, const Layout& layout) {
  return {reinterpret_cast<std::byte*>(bytes.data()), layout, Device::Cpu()};
}

absl::Status Allocate(const Context& context, const v1::AllocateRequest& request) {
  const RequestId id = ReadRequestId(request.holder());
  const Done<View> done = FinishWithView(context, request.holder());
  // Naming a GPU for the first time starts the driver, which only a worker may wait for.
  if (request.device() == "cpu" || context.store.allocator().has_used_a_gpu()) {
    ASSIGN_OR_RETURN(NewBuffer buffer, ReadNewBuffer(request));
    if (context.store.AllocateFromPool(id, std::move(buffer), done)) return absl::OkStatus();
  }
  context.post([=] {
    absl::StatusOr<NewBuffer> buffer = ReadNewBuffer(request);
    if (!buffer.ok()) return done(buffer.status());
    context.store.Allocate(id, *std::move(buffer), context.call->cancellation(), done);
  });
  return absl::OkStatus();
}

absl::Status Open(const Context& context, const v1::OpenRequest& request) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  context.store.Open(ReadRequestId(request.holder()), source, request.ticket(),
                     context.call->cancellation(), FinishWithView(context, request.holder()));
  return absl::OkStatus();
}

absl::Status Get(const Context& context, const v1::GetRequest& request) {
  context.call->LeaveUncounted();
  ASSIGN_OR_RETURN(const Wanted wanted, ReadWanted(request));
  const auto done = [context, request](const absl::StatusOr<Granted>& granted) {
    if (!granted.ok()) return context.call->Finish(granted.status());
    const Entry& entry = *granted->entry;
    const v1::Buffer buffer = DescribeHeld(entry, entry.view, request.known_table());
    Fd descriptor = request.unmaps_at_release()
                        ? context.store.holds().DescriptorOf(ReadRequestId(request.holder()))
                        : Fd();
    context.call->Finish(context.Reply<v1::Buffer>(request.holder(), buffer),
                         std::move(descriptor));
  };
  context.store.Get(wanted, context.call->cancellation(), done);
  return absl::OkStatus();
}

absl::Status Hold(const Context& context, const v1::GetRequest& request) {
  context.call->LeaveUncounted();
  if (request.has_holder()) return Invalid("Hold takes no holder");
  ASSIGN_OR_RETURN(Wanted wanted, ReadWanted(request));
  wanted.holder = request.pid();
  const auto done = [context](const absl::StatusOr<Granted>& granted) {
    if (!granted.ok()) return context.call->Finish(granted.status());
    context.call->Write(DescribeHeld(*granted->entry, granted->entry->view));
    // The callback keeps the call open. Nothing says that the caller's kernels have ended, so a
    // Hold ends as a death does.
    context.call->cancellation().OnCancel(
        [context, session = granted->session] { context.store.EndSession(session); });
  };
  context.store.Get(wanted, context.call->cancellation(), done);
  return absl::OkStatus();
}

absl::Status Share(const Context& context, const v1::ShareRequest& request) {
  const auto done = [call = context.call](const absl::StatusOr<uint64_t>& ticket) {
    v1::ShareResponse response;
    response.set_ticket(ticket.value_or(0));
    if (ticket.ok()) call->Write(response);
    call->Finish(ticket.status());
  };
  context.store.Share(request.buffer_id(), request.session_id(), context.call->cancellation(),
                      done);
  return absl::OkStatus();
}

absl::Status Publish(const Context& context, const v1::PublishRequest& request) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  // Returns false if it has left the work undone.
  const auto publish = [=](bool unless_durable) {
    const auto entry = context.store.Publish(source, request.name(), FromWire(request.metadata()),
                                             request.origin(), unless_durable);
    if (entry.ok() && *entry == nullptr) return false;
    context.call->Finish(context.Reply(DescribeVersion(entry)));
    return true;
  };
  if (!publish(/*unless_durable=*/true)) context.post([publish] { publish(false); });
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
  ASSIGN_OR_RETURN(const Source source, ReadSource(request));
  ASSIGN_OR_RETURN(View view, context.store.Locate(source));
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
  return context.Reply(request.holder(),
                       context.store.Claim(ReadRequestId(request.holder()), request.name(),
                                           request.origin(), ReadTraits(request)));
}

absl::Status Delete(const Context& context, const v1::DeleteRequest& request) {
  return context.Reply(context.store.Delete(request.name()));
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
  if (const int most = kStacks ? kMaxStackSources : 1;
      request.sources().empty() || request.sources_size() > most) {
    return Invalid("there are ", request.sources_size(),
                   " sources; there must be at least 1, and at most ", most);
  }
  std::vector<Source> sources;
  sources.reserve(request.sources_size());
  for (const v1::Source& each : request.sources()) {
    ASSIGN_OR_RETURN(Source source, ReadSource(each));
    sources.push_back(std::move(source));
  }
  ASSIGN_OR_RETURN(const Target target, ReadTarget(request));
  ASSIGN_OR_RETURN(const Conversion how, FromWire(request.conversion()));
  const auto result = kStacks ? context.store.Stack(sources, target, how)
                              : context.store.Convert(sources.front(), target, how);
  return context.Reply(request.holder(), DescribeResult(result, target));
}

absl::Status Resize(const Context& context, const v1::ResizeRequest& request) {
  ASSIGN_OR_RETURN(const ResizeOrder order, ReadResizeOrder(request));
  ASSIGN_OR_RETURN(const Target target, ReadTarget(request));
  return context.Reply(request.holder(),
                       DescribeResult(context.store.Resize(order, target), target));
}

absl::Status Copy(const Context& context, const v1::CopyRequest& request) {
  ASSIGN_OR_RETURN(const Source src, ReadSource(request.source()));
  ASSIGN_OR_RETURN(const Source dst, ReadSource(request.destination()));
  ASSIGN_OR_RETURN(const Conversion how, FromWire(request.conversion()));
  return context.Reply(context.store.Copy(src, dst, how));
}

absl::Status Read(const Context& context, const v1::ReadRequest& request) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  ASSIGN_OR_RETURN(const View view, context.store.Resolve(source));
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
  return context.Reply(
      DescribeVersion(context.store.Publish({view.block->id}, header.name(), std::move(metadata))));
}

absl::Status OpenWriter(const Context& context, const v1::OpenWriterRequest& request) {
  ASSIGN_OR_RETURN(const WriterRequest writer, ReadWriter(request));
  return context.Reply(request.holder(), context.store.channels().OpenWriter(writer));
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

absl::Status Stop(const Context& context, const v1::StopRequest& /*request*/) {
  context.stop();
  return context.Reply(absl::OkStatus());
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
  Method(Runs runs, absl::Status (*handler)(const Context&, Request))
      : runs(runs), handle([handler](const Context& context) -> absl::Status {
          std::decay_t<Request> request;
          ASSIGN_OR_RETURN(const bool has_request, context.call->Read(request));
          return has_request ? handler(context, std::move(request))
                             : Invalid("the call needs a message");
        }) {}

  Runs runs;
  std::function<absl::Status(const Context&)> handle;
};

const absl::flat_hash_map<std::string, Method>& Table() {
  static const auto* const table = new absl::flat_hash_map<std::string, Method>{
      {"Claim", {Method::kAtOnce, Claim}},
      {"Stop", {Method::kAtOnce, Stop}},
      {"Survey", {Method::kAtOnce, Survey}},
      {"Allocate", {Method::kMayPark, Allocate}},
      {"Get", {Method::kMayPark, Get}},
      {"Hold", {Method::kMayPark, Hold}},
      {"Open", {Method::kMayPark, Open}},
      {"Publish", {Method::kMayPark, Publish}},
      {"Share", {Method::kMayPark, Share}},
      {"Convert", {Method::kOnWorker, Convert<false>}},
      {"Copy", {Method::kOnWorker, Copy}},
      {"Delete", {Method::kOnWorker, Delete}},
      {"Evict", {Method::kOnWorker, Evict}},
      {"GetContents", {Method::kOnWorker, GetContents}},
      {"List", {Method::kOnWorker, List}},
      {"ListChannels", {Method::kOnWorker, ListChannels}},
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
  if (found == handlers::Table().end())
    return call->Finish(absl::UnimplementedError("there is no method " + Quote(method)));
  const auto run = [&entry = found->second, context = handlers::Context{service, call}] {
    const absl::Status status = entry.handle(context);
    if (!status.ok() || entry.runs != Method::kMayPark) context.call->Finish(status);
  };
  found->second.runs == Method::kOnWorker ? service.post(run) : run();
}

}  // namespace bufsrv::server
