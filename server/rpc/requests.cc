#include "server/rpc/requests.h"

#include "common/util/status.h"
#include "common/wire/messages.h"
#include "server/rpc/messages.h"

namespace bufsrv::server {

absl::Status HandleAllocate(Store& store, const RequestId& id, const v1::AllocateRequest& request,
                            Patience patience, v1::Buffer& reply) {
  ASSIGN_OR_RETURN(Layout layout, ReadShape(request.dtype(), request.shape()));
  // Naming a GPU for the first time starts the driver, which takes a while.
  if (patience.at_once && request.device() != "cpu" && !store.has_used_a_gpu()) return WouldWait();
  ASSIGN_OR_RETURN(const Device device, DeviceFromWire(request.device()));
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
  ASSIGN_OR_RETURN(View view, store.Open(id, source, request.ticket(), patience,
                                         request.holder().heeds_readonly()));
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

}  // namespace bufsrv::server
