// Translates between the protocol's messages and the store's types.
#ifndef BUFSRV_SERVER_RPC_MESSAGES_H_
#define BUFSRV_SERVER_RPC_MESSAGES_H_

#include "server/store/store.h"

namespace bufsrv::server {

// The Read functions check what a client has sent, and give InvalidArgument if it is malformed.
inline RequestId ReadRequestId(const v1::Holder& holder) {
  return {holder.session_id(), holder.hold_id()};
}
template <typename Message>
Traits ReadTraits(const Message& message) {
  return {message.durable(), message.readonly(), message.evictable()};
}
absl::StatusOr<Wanted> ReadWanted(const v1::GetRequest& request);
absl::StatusOr<NewBuffer> ReadNewBuffer(const v1::AllocateRequest& request);
absl::StatusOr<Source> ReadSource(const v1::Source& source);
absl::StatusOr<Layout> ReadShape(const std::string& dtype, absl::Span<const int64_t> shape);
absl::StatusOr<Target> ReadTarget(const v1::ConvertRequest& request);
absl::StatusOr<Target> ReadTarget(const v1::ResizeRequest& request);
absl::StatusOr<ResizeOrder> ReadResizeOrder(const v1::ResizeRequest& request);
// As DeviceFromWire(), but its failure is for the client to read.
absl::StatusOr<Device> ReadDevice(const std::string& name);
absl::StatusOr<WriterRequest> ReadWriter(const v1::OpenWriterRequest& request);

// The Describe functions fill in a reply.
void Describe(const View& view, v1::Buffer& out);
void Describe(const Entry& entry, v1::Buffer& out);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_MESSAGES_H_
