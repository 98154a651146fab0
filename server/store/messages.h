// Translates between the protocol's messages and the daemon's types.
#ifndef BUFSRV_SERVER_STORE_MESSAGES_H_
#define BUFSRV_SERVER_STORE_MESSAGES_H_

#include "common/wire/messages.h"
#include "server/names/catalog.h"
#include "server/names/request_id.h"

namespace bufsrv::server {

inline RequestId ReadRequestId(const v1::Holder& holder) {
  return {holder.session_id(), holder.hold_id()};
}
template <typename Message>
Traits ReadTraits(const Message& message) {
  return {message.durable(), message.readonly(), message.evictable()};
}
// A layout in C order. InvalidArgument if the dtype or the shape is malformed.
absl::StatusOr<Layout> ReadShape(const std::string& dtype, absl::Span<const int64_t> shape);
// As DeviceFromWire(), but its failure is for the client to read.
absl::StatusOr<Device> ReadDevice(const std::string& name);

// The Describe functions fill in a reply.
void Describe(const View& view, v1::Buffer& out);
void Describe(const Entry& entry, v1::Buffer& out);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_MESSAGES_H_
