#include "server/rpc/requests.h"

#include "common/util/status.h"
#include "common/wire/messages.h"
#include "server/rpc/messages.h"

namespace bufsrv::server {
namespace {

void DescribeResult(const Entry& result, const Target& target, v1::Buffer& reply) {
  Describe(result, reply);
  // Without a hold, nothing would keep the allocation's handle valid.
  if (!target.request) reply.clear_allocation();
}

absl::Status ConvertOrStack(Store& store, const v1::ConvertRequest& request, bool stack,
                            v1::Buffer& reply) {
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
  ASSIGN_OR_RETURN(const EntryPtr result, stack ? store.Stack(sources, target, how)
                                                : store.Convert(sources.front(), target, how));
  DescribeResult(*result, target, reply);
  return absl::OkStatus();
}

}  // namespace

absl::Status HandleAllocate(Store& store, const RequestId& id, const v1::AllocateRequest& request,
                            Patience patience, v1::Buffer& reply) {
  ASSIGN_OR_RETURN(Layout layout, ReadShape(request.dtype(), request.shape()));
  // Naming a GPU for the first time starts the driver, which takes a while.
  if (patience.at_once && request.device() != "cpu" && !store.has_used_a_gpu()) return WouldWait();
  ASSIGN_OR_RETURN(const Device device, ReadDevice(request.device()));
  if (!patience.at_once) {
    ASSIGN_OR_RETURN(patience.timeout, TimeoutFromWire(request.timeout_seconds()));
  }
  const NewBuffer buffer = {device, std::move(layout), request.zero(), ReadTraits(request)};
  ASSIGN_OR_RETURN(const View view, store.Allocate(id, buffer, patience));
  Describe(view, reply);
  return absl::OkStatus();
}

absl::StatusOr<View> HandleOpen(Store& store, const RequestId& id, const v1::OpenRequest& request,
                                const Patience& patience, v1::Buffer& reply) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  ASSIGN_OR_RETURN(View view, store.Open(id, source, request.ticket(), patience));
  Describe(view, reply);
  return view;
}

absl::Status HandlePublish(Store& store, const v1::PublishRequest& request,
                           const Patience& patience, v1::PublishResponse& reply) {
  ASSIGN_OR_RETURN(const Source source, ReadSource(request.source()));
  ASSIGN_OR_RETURN(const EntryPtr entry,
                   store.Publish(source, request.name(), FromWire(request.metadata()),
                                 request.origin(), patience));
  reply.set_version(entry->version);
  return absl::OkStatus();
}

absl::Status HandleConvert(Store& store, const v1::ConvertRequest& request, v1::Buffer& reply) {
  return ConvertOrStack(store, request, /*stack=*/false, reply);
}

absl::Status HandleStack(Store& store, const v1::ConvertRequest& request, v1::Buffer& reply) {
  return ConvertOrStack(store, request, /*stack=*/true, reply);
}

absl::Status HandleResize(Store& store, const v1::ResizeRequest& request, v1::Buffer& reply) {
  ASSIGN_OR_RETURN(const ResizeOrder order, ReadResizeOrder(request));
  ASSIGN_OR_RETURN(const Target target, ReadTarget(request));
  ASSIGN_OR_RETURN(const EntryPtr result, store.Resize(order, target));
  DescribeResult(*result, target, reply);
  return absl::OkStatus();
}

absl::Status HandleCopy(Store& store, const v1::CopyRequest& request) {
  ASSIGN_OR_RETURN(const Source src, ReadSource(request.source()));
  ASSIGN_OR_RETURN(const Source dst, ReadSource(request.destination()));
  ASSIGN_OR_RETURN(const Conversion how, FromWire(request.conversion()));
  return store.Copy(src, dst, how);
}

}  // namespace bufsrv::server
