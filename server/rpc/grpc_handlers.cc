#include "server/rpc/grpc_handlers.h"

#include <spdlog/spdlog.h>

#include "common/util/status.h"
#include "common/wire/messages.h"
#include "common/wire/rpc.h"
#include "server/rpc/messages.h"
#include "server/rpc/requests.h"
#include "server/store/byte_streams.h"

namespace bufsrv::server {

grpc::Status GrpcHandlers::Conclude(const absl::Status& status) {
  ++outcomes_[status.raw_code()];
  if (!status.ok()) spdlog::debug("refused a request: {}", Printable(status.message()));
  return ToGrpc(status);
}

grpc::Status GrpcHandlers::Handle(absl::FunctionRef<absl::Status()> handler) {
  CatchUp();
  return Conclude(handler());
}

template <typename Request, typename Response, auto kMethod>
absl::StatusOr<std::string> GrpcHandlers::CallSerialized(GrpcHandlers& handlers,
                                                         const std::string& bytes) {
  Request request;
  if (!request.ParseFromString(bytes)) return Invalid("the request is malformed");
  Response response;
  const grpc::Status status = (handlers.*kMethod)(nullptr, &request, &response);
  if (status.ok()) return response.SerializeAsString();
  return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
}

GrpcHandlers::KernelCall GrpcHandlers::FindKernelCall(const std::string& method) {
  using Self = GrpcHandlers;
  if (method == "Copy") return CallSerialized<v1::CopyRequest, v1::CopyResponse, &Self::Copy>;
  if (method == "Convert") return CallSerialized<v1::ConvertRequest, v1::Buffer, &Self::Convert>;
  if (method == "Stack") return CallSerialized<v1::ConvertRequest, v1::Buffer, &Self::Stack>;
  if (method == "Resize") return CallSerialized<v1::ResizeRequest, v1::Buffer, &Self::Resize>;
  return nullptr;
}

grpc::Status GrpcHandlers::MakeBundle(Context* context,
                                      grpc::ServerReader<v1::MakeBundleRequest>* reader,
                                      v1::MakeBundleResponse* /*response*/) {
  return Handle([&]() -> absl::Status {
    v1::MakeBundleRequest request;
    if (!reader->Read(&request)) return Invalid("the call needs a message");
    const uint64_t id = request.buffer_id();
    const bool untrusted = request.contents().untrusted();
    std::vector<BundleTable::Entry> entries;
    do {
      RETURN_IF_ERROR(AppendPage(request.contents(), entries));
    } while (reader->Read(&request));
    if (context->IsCancelled()) return absl::CancelledError();
    ASSIGN_OR_RETURN(BundleTable table, BundleTable::Of(std::move(entries)));
    table.set_untrusted(untrusted);
    return store_.MakeBundle(id, std::move(table));
  });
}

grpc::Status GrpcHandlers::GetContents(Context* /*context*/, const v1::Source* request,
                                       grpc::ServerWriter<v1::Contents>* writer) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Source source, ReadSource(*request));
    ASSIGN_OR_RETURN(View view, store_.Locate(source));
    if (!view.is_bundle) return Invalid("the source is not a bundle");
    // So that a caller who stops reading holds no buffer.
    const auto table = std::exchange(view.block, nullptr)->table();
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
    ASSIGN_OR_RETURN(const ClaimAnswer answer,
                     store_.Claim(ReadRequestId(request->holder()), request->name(),
                                  request->origin(), ReadTraits(*request)));
    if (answer.loaded != nullptr) response->set_version(answer.loaded->version);
    if (answer.granted) response->set_granted(true);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Publish(Context* /*context*/, const v1::PublishRequest* request,
                                   v1::PublishResponse* response) {
  return Handle([&] { return HandlePublish(store_, *request, {}, *response); });
}

grpc::Status GrpcHandlers::Delete(Context* /*context*/, const v1::DeleteRequest* request,
                                  v1::DeleteResponse* /*response*/) {
  return Handle([&] { return store_.Delete(request->name()); });
}

grpc::Status GrpcHandlers::Evict(Context* /*context*/, const v1::EvictRequest* request,
                                 v1::EvictResponse* /*response*/) {
  return Handle([&] { return store_.Evict(request->name()); });
}

grpc::Status GrpcHandlers::List(Context* /*context*/, const v1::ListRequest* request,
                                grpc::ServerWriter<v1::ListResponse>* writer) {
  return Handle([&] {
    constexpr size_t kPageEntries = 500;
    for (std::string after;;) {
      v1::ListResponse page;
      for (const Listing& listing : store_.List(request->prefix(), after, kPageEntries)) {
        Describe(listing, *page.add_entries());
        after = listing.entry->name;
      }
      if (page.entries().empty() || !writer->Write(page)) return absl::OkStatus();
    }
  });
}

grpc::Status GrpcHandlers::Stat(Context* /*context*/, const v1::StatRequest* request,
                                v1::ListResponse::Entry* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Listing listing, store_.Stat(request->name()));
    Describe(listing, *response);
    ToWire(listing.entry->metadata, *response->mutable_metadata());
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Stats(Context* /*context*/, const v1::StatsRequest* request,
                                 v1::StatsResponse* response) {
  return Handle([&] {
    constexpr uint32_t kMostShown = 10'000;
    Describe(store_.GetStats(std::min(request->largest(), kMostShown)), *response);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Share(Context* /*context*/, const v1::ShareRequest* request,
                                 v1::ShareResponse* response) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const uint64_t ticket,
                     store_.Share(request->buffer_id(), request->session_id()));
    response->set_ticket(ticket);
    return absl::OkStatus();
  });
}

grpc::Status GrpcHandlers::Open(Context* /*context*/, const v1::OpenRequest* request,
                                v1::Buffer* response) {
  return Handle([&] {
    return HandleOpen(store_, ReadRequestId(request->holder()), *request, {}, *response).status();
  });
}

grpc::Status GrpcHandlers::Convert(Context* /*context*/, const v1::ConvertRequest* request,
                                   v1::Buffer* response) {
  return Handle([&] { return HandleConvert(store_, *request, *response); });
}

grpc::Status GrpcHandlers::Stack(Context* /*context*/, const v1::ConvertRequest* request,
                                 v1::Buffer* response) {
  return Handle([&] { return HandleStack(store_, *request, *response); });
}

grpc::Status GrpcHandlers::Copy(Context* /*context*/, const v1::CopyRequest* request,
                                v1::CopyResponse* /*response*/) {
  return Handle([&] { return HandleCopy(store_, *request); });
}

grpc::Status GrpcHandlers::Resize(Context* /*context*/, const v1::ResizeRequest* request,
                                  v1::Buffer* response) {
  return Handle([&] { return HandleResize(store_, *request, *response); });
}

grpc::Status GrpcHandlers::Read(Context* /*context*/, const v1::ReadRequest* request,
                                grpc::ServerWriter<v1::ReadResponse>* writer) {
  return Handle([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Source source, ReadSource(request->source()));
    ASSIGN_OR_RETURN(const View view, store_.Resolve(source));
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
    ASSIGN_OR_RETURN(const Device device, ReadDevice(header.device()));
    ASSIGN_OR_RETURN(const View view, store_.MakeBuffer(device, layout, {}));
    ByteWriter bytes(store_, view);
    do {
      RETURN_IF_ERROR(bytes.Append(*request.mutable_data()));
    } while (reader->Read(&request));
    RETURN_IF_ERROR(bytes.CheckFull());
    if (context->IsCancelled()) return absl::CancelledError();
    ASSIGN_OR_RETURN(const EntryPtr entry,
                     store_.Publish({view.block->id}, header.name(), std::move(metadata)));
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
    return store_.channels().ReplaceSlot(ReadRequestId(request->holder()), request->slot(),
                                         request->old_buffer_id());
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
