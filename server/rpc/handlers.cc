#include "server/rpc/handlers.h"

#include "common/util/status.h"
#include "common/wire/messages.h"
#include "server/store/byte_streams.h"

namespace bufsrv::server::handlers {
namespace {

absl::Status DescribeResult(const absl::StatusOr<EntryPtr>& result, const Target& target,
                            v1::Buffer& response) {
  RETURN_IF_ERROR(result.status());
  Describe(**result, response);
  // Without a hold, nothing would keep the allocation's handle valid.
  if (!target.request) response.clear_allocation();
  return absl::OkStatus();
}

absl::Status ConvertOrStack(Store& store, const v1::ConvertRequest& request, bool stack,
                            v1::Buffer& response) {
  if (const int most = stack ? kMaxStackSources : 1;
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
  return DescribeResult(
      stack ? store.Stack(sources, target, how) : store.Convert(sources.front(), target, how),
      target, response);
}

// Adds a small bundle's table, which saves the client a call.
void AddTable(const View& view, v1::Buffer& response) {
  constexpr size_t kMostArrays = 1000;  // More would hold up the other sessions.
  const Block::Table table = view.is_bundle ? view.block->table() : nullptr;
  if (table != nullptr && table->entries().size() <= kMostArrays)
    ToWire(*table, 0, *response.mutable_contents());
}

v1::Buffer DescribeGranted(const Granted& granted, const v1::GetRequest& request) {
  v1::Buffer response;
  Describe(*granted.entry, response);
  if (request.known_table() == 0 || request.known_table() != response.table_hash())
    AddTable(granted.entry->view, response);
  return response;
}

// Returns a Done that finishes the call with a buffer that `holder` has been granted.
Done<View> ReplyWithHeld(Store& store, const v1::Holder& holder, const CallPtr& call) {
  return [&store, holder, call](const absl::StatusOr<View>& view) {
    if (view.ok()) {
      ReleaseOnCancel(store, holder, *call);
      v1::Buffer response;
      Describe(*view, response);
      AddTable(*view, response);
      call->Write(response);
    }
    call->Finish(view.status());
  };
}

}  // namespace

void ReleaseOnCancel(Store& store, const v1::Holder& holder, const Call& call) {
  call.cancellation().OnCancel(
      [&store, request = ReadRequestId(holder)] { store.Release(request); });
}

absl::StatusOr<bool> AllocateFromPool(Store& store, const v1::AllocateRequest& request,
                                      v1::Buffer& response) {
  // Naming a GPU for the first time starts the driver.
  if (request.device() != "cpu" && !store.has_used_a_gpu()) return false;
  ASSIGN_OR_RETURN(NewBuffer buffer, ReadNewBuffer(request));
  ASSIGN_OR_RETURN(const auto view,
                   store.AllocateFromPool(ReadRequestId(request.holder()), std::move(buffer)));
  if (view) Describe(*view, response);
  return view.has_value();
}

absl::Status Allocate(Store& store, const v1::AllocateRequest& request, const CallPtr& call) {
  ASSIGN_OR_RETURN(NewBuffer buffer, ReadNewBuffer(request));
  store.Allocate(ReadRequestId(request.holder()), std::move(buffer), call->cancellation(),
                 ReplyWithHeld(store, request.holder(), call));
  return absl::OkStatus();
}

absl::Status Open(Store& store, const v1::OpenRequest& request, const CallPtr& call) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  store.Open(ReadRequestId(request.holder()), source, request.ticket(), call->cancellation(),
             ReplyWithHeld(store, request.holder(), call));
  return absl::OkStatus();
}

absl::Status Get(Store& store, const v1::GetRequest& request, const CallPtr& call) {
  call->LeaveUncounted();
  ASSIGN_OR_RETURN(const Wanted wanted, ReadWanted(request));
  store.Get(wanted, call->cancellation(),
            [&store, request, call](const absl::StatusOr<Granted>& granted) {
              if (!granted.ok()) return call->Finish(granted.status());
              ReleaseOnCancel(store, request.holder(), *call);
              call->Write(DescribeGranted(*granted, request));
              call->Finish(absl::OkStatus(),
                           request.unmaps_at_release()
                               ? store.DescriptorOf(ReadRequestId(request.holder()))
                               : Fd());
            });
  return absl::OkStatus();
}

absl::Status Hold(Store& store, const v1::GetRequest& request, const CallPtr& call) {
  call->LeaveUncounted();
  if (request.has_holder()) return Invalid("Hold takes no holder");
  ASSIGN_OR_RETURN(Wanted wanted, ReadWanted(request));
  wanted.holder = request.pid();
  store.Get(wanted, call->cancellation(),
            [&store, request, call](const absl::StatusOr<Granted>& granted) {
              if (!granted.ok()) return call->Finish(granted.status());
              call->Write(DescribeGranted(*granted, request));
              // The callback keeps the call open. Nothing says that the caller's kernels have
              // ended, so a Hold ends as a death does.
              call->cancellation().OnCancel(
                  [&store, call, session = granted->session] { store.EndSession(session); });
            });
  return absl::OkStatus();
}

absl::Status Share(Store& store, const v1::ShareRequest& request, const CallPtr& call) {
  store.Share(request.buffer_id(), request.session_id(), call->cancellation(),
              [call](const absl::StatusOr<uint64_t>& ticket) {
                v1::ShareResponse response;
                response.set_ticket(ticket.value_or(0));
                if (ticket.ok()) call->Write(response);
                call->Finish(ticket.status());
              });
  return absl::OkStatus();
}

absl::Status MakeBundle(Store& store, v1::MakeBundleRequest request, Call& call) {
  const uint64_t id = request.buffer_id();
  const bool untrusted = request.contents().untrusted();
  std::vector<BundleTable::Entry> entries;
  for (bool has_more = true; has_more;) {
    RETURN_IF_ERROR(AppendPage(request.contents(), entries));
    ASSIGN_OR_RETURN(has_more, call.Read(request));
  }
  ASSIGN_OR_RETURN(BundleTable table, BundleTable::Of(std::move(entries)));
  table.set_untrusted(untrusted);
  RETURN_IF_ERROR(store.MakeBundle(id, std::move(table)));
  call.Write(v1::MakeBundleResponse());
  return absl::OkStatus();
}

absl::Status GetContents(Store& store, const v1::Source& request, Call& call) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request));
  ASSIGN_OR_RETURN(View view, store.Locate(source));
  if (!view.is_bundle) return Invalid("the source is not a bundle");
  // So that a caller who stops reading holds no buffer.
  const auto table = std::exchange(view.block, nullptr)->table();
  for (size_t index = 0; index < CountPages(*table); ++index) {
    v1::Contents page;
    ToWire(*table, index, page);
    if (!call.Write(page)) break;
  }
  return absl::OkStatus();
}

absl::Status Claim(Store& store, const v1::ClaimRequest& request, v1::ClaimResponse& response) {
  ASSIGN_OR_RETURN(const ClaimAnswer answer,
                   store.Claim(ReadRequestId(request.holder()), request.name(), request.origin(),
                               ReadTraits(request)));
  if (answer.loaded != nullptr) response.set_version(answer.loaded->version);
  if (answer.granted) response.set_granted(true);
  return absl::OkStatus();
}

absl::StatusOr<bool> Publish(Store& store, const v1::PublishRequest& request, bool unless_durable,
                             v1::PublishResponse& response) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  ASSIGN_OR_RETURN(const EntryPtr entry,
                   store.Publish(source, request.name(), FromWire(request.metadata()),
                                 request.origin(), unless_durable));
  if (entry != nullptr) response.set_version(entry->version);
  return entry != nullptr;
}

absl::Status Delete(Store& store, const v1::DeleteRequest& request,
                    v1::DeleteResponse& /*response*/) {
  return store.Delete(request.name());
}

absl::Status Evict(Store& store, const v1::EvictRequest& request, v1::EvictResponse& /*response*/) {
  return store.Evict(request.name());
}

absl::Status List(Store& store, const v1::ListRequest& request, Call& call) {
  constexpr size_t kPageEntries = 500;
  for (std::string after;;) {
    v1::ListResponse page;
    for (const Listing& listing : store.List(request.prefix(), after, kPageEntries)) {
      Describe(listing, *page.add_entries());
      after = listing.entry->name;
    }
    if (page.entries().empty() || !call.Write(page)) return absl::OkStatus();
  }
}

absl::Status Stat(Store& store, const v1::StatRequest& request, v1::ListResponse::Entry& response) {
  ASSIGN_OR_RETURN(const Listing listing, store.Stat(request.name()));
  Describe(listing, response);
  ToWire(listing.entry->metadata, *response.mutable_metadata());
  return absl::OkStatus();
}

absl::Status Stats(Store& store, const v1::StatsRequest& request, v1::StatsResponse& response) {
  constexpr uint32_t kMostShown = 10'000;
  Describe(store.GetStats(std::min(request.largest(), kMostShown)), response);
  return absl::OkStatus();
}

absl::Status Convert(Store& store, const v1::ConvertRequest& request, v1::Buffer& response) {
  return ConvertOrStack(store, request, /*stack=*/false, response);
}

absl::Status Stack(Store& store, const v1::ConvertRequest& request, v1::Buffer& response) {
  return ConvertOrStack(store, request, /*stack=*/true, response);
}

absl::Status Resize(Store& store, const v1::ResizeRequest& request, v1::Buffer& response) {
  ASSIGN_OR_RETURN(const ResizeOrder order, ReadResizeOrder(request));
  ASSIGN_OR_RETURN(const Target target, ReadTarget(request));
  return DescribeResult(store.Resize(order, target), target, response);
}

absl::Status Copy(Store& store, const v1::CopyRequest& request, v1::CopyResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Source src, ReadSource(request.source()));
  ASSIGN_OR_RETURN(const Source dst, ReadSource(request.destination()));
  ASSIGN_OR_RETURN(const Conversion how, FromWire(request.conversion()));
  return store.Copy(src, dst, how);
}

absl::Status Read(Store& store, const v1::ReadRequest& request, Call& call) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  ASSIGN_OR_RETURN(const View view, store.Resolve(source));
  v1::ReadResponse response;
  Describe(view, *response.mutable_buffer());
  response.mutable_buffer()->clear_allocation();
  return ReadBytes(store, view, [&](std::string bytes) {
    response.set_data(std::move(bytes));
    const bool sent = call.Write(response);
    response.Clear();
    return sent;
  });
}

absl::Status Write(Store& store, v1::WriteRequest request, Call& call) {
  if (!request.has_header()) return Invalid("the first message needs a header");
  const v1::WriteRequest::Header header = request.header();
  Metadata metadata = FromWire(header.metadata());
  RETURN_IF_ERROR(CheckName(header.name()));
  RETURN_IF_ERROR(CheckMetadata(metadata));
  ASSIGN_OR_RETURN(const Layout layout, ReadShape(header.dtype(), header.shape()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(header.device()));
  ASSIGN_OR_RETURN(const View view, store.MakeBuffer({device, layout}));
  ByteWriter bytes(store, view);
  for (bool has_more = true; has_more;) {
    RETURN_IF_ERROR(bytes.Append(*request.mutable_data()));
    ASSIGN_OR_RETURN(has_more, call.Read(request));
  }
  RETURN_IF_ERROR(bytes.CheckFull());
  ASSIGN_OR_RETURN(const EntryPtr entry,
                   store.Publish({view.block->id}, header.name(), std::move(metadata)));
  v1::PublishResponse response;
  response.set_version(entry->version);
  call.Write(response);
  return absl::OkStatus();
}

absl::Status OpenWriter(Store& store, const v1::OpenWriterRequest& request,
                        v1::Endpoint& response) {
  ASSIGN_OR_RETURN(const WriterRequest writer, ReadWriter(request));
  ASSIGN_OR_RETURN(const EndpointFacts endpoint, store.channels().OpenWriter(writer));
  Describe(endpoint, response);
  return absl::OkStatus();
}

absl::Status Survey(Store& store, const v1::Holder& request, v1::SurveyResponse& response) {
  ASSIGN_OR_RETURN(const auto survey, store.channels().SurveyFor(ReadRequestId(request)));
  Describe(survey, response);
  return absl::OkStatus();
}

absl::Status ReplaceSlot(Store& store, const v1::ReplaceSlotRequest& request,
                         v1::ReplaceSlotResponse& /*response*/) {
  return store.channels().ReplaceSlot(ReadRequestId(request.holder()), request.slot(),
                                      request.old_buffer_id());
}

absl::Status ListChannels(Store& store, const v1::ListRequest& request, Call& call) {
  for (const ChannelFacts& channel : store.channels().List(request.prefix())) {
    v1::Channel described;
    Describe(channel, described);
    if (!call.Write(described)) break;
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::server::handlers
