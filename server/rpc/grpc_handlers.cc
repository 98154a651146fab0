#include "server/rpc/grpc_handlers.h"

#include <spdlog/spdlog.h>

#include "common/util/status.h"
#include "common/wire/messages.h"
#include "common/wire/rpc.h"
#include "server/rpc/messages.h"
#include "server/store/byte_streams.h"

namespace bufsrv::server {

namespace {

void AddHolders(const absl::flat_hash_map<uint64_t, absl::btree_set<int>>& pids_by_block,
                const Entry& entry, v1::ListResponse::Entry& out) {
  if (const auto pids = pids_by_block.find(entry.view.block->id); pids != pids_by_block.end()) {
    for (const int pid : pids->second) out.add_holders(pid);
  }
}

}  // namespace

grpc::Status GrpcHandlers::Handle(absl::FunctionRef<absl::Status()> handler) {
  catch_up_();
  const absl::Status status = handler();
  ++outcomes_[status.raw_code()];
  if (!status.ok()) spdlog::debug("refused a request: {}", Printable(status.message()));
  return ToGrpc(status);
}

grpc::Status GrpcHandlers::Allocate(Context* context, const v1::AllocateRequest* request,
                                    v1::Buffer* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Layout layout, ReadShape(request->dtype(), request->shape()));
    const RequestId holder = ReadRequestId(request->holder());
    ASSIGN_OR_RETURN(const Device device, DeviceFromWire(request->device()));
    ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutFromWire(request->timeout_seconds()));
    RETURN_IF_ERROR(store_.holds().CheckSession(holder.session));
    const Patience patience = {timeout, [&] { return context->IsCancelled(); }};
    ASSIGN_OR_RETURN(const View view, store_.Allocate(device, layout, patience,
                                                      {request->durable(), holder.session}));
    if (request->zero()) RETURN_IF_ERROR(store_.Zero(view));
    Describe(view, *response);
    return store_.holds().Grant(holder, view.block);
  });
}

grpc::Status GrpcHandlers::MakeBundle(Context* context,
                                      grpc::ServerReader<v1::MakeBundleRequest>* reader,
                                      v1::MakeBundleResponse* /*response*/) {
  return Handle([&]() -> absl::Status {
    v1::MakeBundleRequest request;
    if (!reader->Read(&request)) return Invalid("the call needs a message");
    const uint64_t id = request.buffer_id();
    std::vector<BundleTable::Entry> entries;
    do {
      RETURN_IF_ERROR(AppendPage(request.contents(), entries));
    } while (reader->Read(&request));
    if (context->IsCancelled()) return absl::CancelledError();
    ASSIGN_OR_RETURN(BundleTable table, BundleTable::Of(std::move(entries)));
    return store_.MakeBundle(id, std::move(table));
  });
}

grpc::Status GrpcHandlers::GetContents(Context* /*context*/, const v1::Source* request,
                                       grpc::ServerWriter<v1::Contents>* writer) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(View view, ReadSource(store_, *request));
    if (!view.is_bundle) return Invalid("the source is not a bundle");
    // So that a caller who stops reading holds no buffer.
    const auto table = std::exchange(view.block, nullptr)->table.load();
    for (size_t index = 0; index < CountPages(*table); ++index) {
      v1::Contents page;
      ToWire(*table, index, page);
      if (!writer->Write(page)) break;
    }
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Claim(Context* /*context*/, const v1::ClaimRequest* request,
                                 v1::ClaimResponse* response) {
  return Handle([&]() -> absl::Status {
    // The claim first: whoever had it has published by the time that it is free.
    ASSIGN_OR_RETURN(const bool granted,
                     store_.holds().Claim(ReadRequestId(request->holder()), request->name()));
    const absl::StatusOr<EntryPtr> found = store_.catalog().Find(request->name());
    if (!absl::IsNotFound(found.status())) RETURN_IF_ERROR(found.status());
    if (const EntryPtr entry = found.value_or(nullptr);
        entry != nullptr && entry->origin == request->origin() &&
        (entry->view.block->traits.durable || !request->durable())) {
      response->set_version(entry->version);
    } else if (granted) {
      response->set_granted(true);
    }
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Publish(Context* /*context*/, const v1::PublishRequest* request,
                                   v1::PublishResponse* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(View view, ReadSource(store_, request->source()));
    ASSIGN_OR_RETURN(const EntryPtr entry,
                     store_.catalog().Publish(request->name(), std::move(view),
                                              FromWire(request->metadata()), request->origin()));
    response->set_version(entry->version);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Delete(Context* /*context*/, const v1::DeleteRequest* request,
                                  v1::DeleteResponse* /*response*/) {
  return Handle([&] {
    const std::string& name = request->name();
    return store_.channels().Delete(name) ? absl::OkStatus() : store_.catalog().Delete(name);
  });
}

grpc::Status GrpcHandlers::List(Context* /*context*/, const v1::ListRequest* request,
                                grpc::ServerWriter<v1::ListResponse>* writer) {
  return Handle([&] {
    constexpr size_t kPageEntries = 500;
    const auto holders = store_.holds().PidsByBlock();
    for (std::string after;;) {
      v1::ListResponse page;
      for (const EntryPtr& entry : store_.catalog().List(request->prefix(), after, kPageEntries)) {
        v1::ListResponse::Entry& out = *page.add_entries();
        Describe(*entry, out);
        after = entry->name;
        AddHolders(holders, *entry, out);
      }
      if (page.entries().empty() || !writer->Write(page)) return absl::OkStatus();
    }
  });
}

grpc::Status GrpcHandlers::Stat(Context* /*context*/, const v1::StatRequest* request,
                                v1::ListResponse::Entry* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const EntryPtr entry, store_.catalog().Find(request->name()));
    Describe(*entry, *response);
    ToWire(entry->metadata, *response->mutable_metadata());
    const auto holders = store_.holds().PidsByBlock();
    AddHolders(holders, *entry, *response);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Stats(Context* /*context*/, const v1::StatsRequest* request,
                                 v1::StatsResponse* response) {
  return Handle([&] {
    constexpr uint32_t kMostShown = 10'000;
    Describe(store_, std::min(request->largest(), kMostShown), *response);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Share(Context* /*context*/, const v1::ShareRequest* request,
                                 v1::ShareResponse* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(View view, store_.Resolve({request->buffer_id()}));
    ASSIGN_OR_RETURN(const uint64_t ticket, store_.tickets().Issue(std::move(view.block)));
    response->set_ticket(ticket);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Open(Context* /*context*/, const v1::OpenRequest* request,
                                v1::Buffer* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const View view, ReadSource(store_, request->source()));
    RETURN_IF_ERROR(store_.holds().Grant(ReadRequestId(request->holder()), view.block));
    store_.tickets().Redeem(request->ticket(), *view.block);
    Describe(view, *response);
    return absl::OkStatus();
  });
}

absl::Status GrpcHandlers::MakeResult(const v1::ConvertRequest& request, bool stack,
                                      v1::Buffer& response) {
  if (const int most = stack ? kMaxStackSources : 1;
      request.sources().empty() || request.sources_size() > most) {
    return Invalid("there are ", request.sources_size(),
                   " sources; there must be at least 1, and at most ", most);
  }
  if (!request.has_holder() && !request.has_name()) {
    return Invalid("the result needs a holder or a name");
  }
  if (request.has_name()) RETURN_IF_ERROR(CheckName(request.name()));
  if (request.has_holder()) {
    RETURN_IF_ERROR(store_.holds().CheckSession(request.holder().session_id()));
  }
  std::vector<View> sources;
  for (const v1::Source& source : request.sources()) {
    ASSIGN_OR_RETURN(View view, ReadOperand(store_, source));
    sources.push_back(std::move(view));
  }
  ASSIGN_OR_RETURN(const Target target, ReadTarget(request, sources.front()));
  ASSIGN_OR_RETURN(const Conversion how, FromWire(request.conversion()));
  ASSIGN_OR_RETURN(View result, stack ? store_.Stack(sources, target, how)
                                      : store_.Convert(sources.front(), target, how));

  if (request.has_holder()) {
    RETURN_IF_ERROR(store_.holds().Grant(ReadRequestId(request.holder()), result.block));
  }
  if (request.has_name()) {
    ASSIGN_OR_RETURN(const EntryPtr entry,
                     store_.catalog().Publish(request.name(), std::move(result), {}));
    Describe(*entry, response);
  } else {
    Describe(result, response);
  }
  // Nothing would keep the handle valid.
  if (!request.has_holder()) response.clear_allocation();
  return absl::OkStatus();
}

grpc::Status GrpcHandlers::Convert(Context* /*context*/, const v1::ConvertRequest* request,
                                   v1::Buffer* response) {
  return Handle([&] { return MakeResult(*request, /*stack=*/false, *response); });
}

grpc::Status GrpcHandlers::Stack(Context* /*context*/, const v1::ConvertRequest* request,
                                 v1::Buffer* response) {
  return Handle([&] { return MakeResult(*request, /*stack=*/true, *response); });
}

grpc::Status GrpcHandlers::Copy(Context* /*context*/, const v1::CopyRequest* request,
                                v1::CopyResponse* /*response*/) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const View src, ReadOperand(store_, request->source()));
    ASSIGN_OR_RETURN(const View dst, ReadOperand(store_, request->destination()));
    ASSIGN_OR_RETURN(const Conversion how, FromWire(request->conversion()));
    return store_.Copy(AsOperand(src), AsOperand(dst), how);
  });
}

grpc::Status GrpcHandlers::Read(Context* /*context*/, const v1::ReadRequest* request,
                                grpc::ServerWriter<v1::ReadResponse>* writer) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const View view, ReadSource(store_, request->source()));
    RETURN_IF_ERROR(store_.EnsureMapped(view));
    v1::ReadResponse response;
    Describe(view, *response.mutable_buffer());
    response.mutable_buffer()->clear_allocation();
    return ReadBytes(store_, view, [&](std::string bytes) {
      response.set_data(std::move(bytes));
      const bool sent = writer->Write(response);
      response.Clear();
      return sent;
    });
  });
}

grpc::Status GrpcHandlers::Write(Context* context, grpc::ServerReader<v1::WriteRequest>* reader,
                                 v1::PublishResponse* response) {
  return Handle([&]() -> absl::Status {
    v1::WriteRequest request;
    if (!reader->Read(&request) || !request.has_header()) {
      return Invalid("the first message needs a header");
    }
    const v1::WriteRequest::Header header = request.header();
    Metadata metadata = FromWire(header.metadata());
    RETURN_IF_ERROR(CheckName(header.name()));
    RETURN_IF_ERROR(CheckMetadata(metadata));
    ASSIGN_OR_RETURN(const Layout layout, ReadShape(header.dtype(), header.shape()));
    ASSIGN_OR_RETURN(const Device device, DeviceFromWire(header.device()));
    ASSIGN_OR_RETURN(View view, store_.Allocate(device, layout, {}));
    ByteWriter bytes(store_, view);
    do {
      RETURN_IF_ERROR(bytes.Append(*request.mutable_data()));
    } while (reader->Read(&request));
    RETURN_IF_ERROR(bytes.CheckFull());
    if (context->IsCancelled()) return absl::CancelledError();
    ASSIGN_OR_RETURN(const EntryPtr entry,
                     store_.catalog().Publish(header.name(), std::move(view), std::move(metadata)));
    response->set_version(entry->version);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::OpenWriter(Context* /*context*/, const v1::OpenWriterRequest* request,
                                      v1::Endpoint* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const WriterRequest writer, ReadWriter(*request));
    ASSIGN_OR_RETURN(const EndpointFacts endpoint, store_.channels().OpenWriter(writer));
    Describe(endpoint, *response);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Survey(Context* /*context*/, const v1::Holder* request,
                                  v1::SurveyResponse* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto survey, store_.channels().SurveyFor(ReadRequestId(*request)));
    Describe(survey, *response);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::ReplaceSlot(Context* /*context*/, const v1::ReplaceSlotRequest* request,
                                       v1::ReplaceSlotResponse* /*response*/) {
  return Handle([&] {
    return store_.channels().ReplaceSlot(ReadRequestId(request->holder()), request->slot());
  });
}

grpc::Status GrpcHandlers::ListChannels(Context* /*context*/, const v1::ListRequest* request,
                                        grpc::ServerWriter<v1::Channel>* writer) {
  return Handle([&] {
    for (const ChannelFacts& channel : store_.channels().List(request->prefix())) {
      v1::Channel described;
      Describe(channel, described);
      if (!writer->Write(described)) break;
    }
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Stop(Context* /*context*/, const v1::StopRequest* /*request*/,
                                v1::StopResponse* /*response*/) {
  stop_();
  return grpc::Status::OK;
}

}  // namespace bufsrv::server
