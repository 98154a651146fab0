// Bytes that are too many for a packet of the session socket. They travel in a memfd.
#ifndef BUFSRV_COMMON_WIRE_PAYLOAD_H_
#define BUFSRV_COMMON_WIRE_PAYLOAD_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/util/fd.h"
#include "common/wire/session_socket.h"

namespace bufsrv {

// What a packet has room for, beside its message's other fields.
inline constexpr size_t kMaxInlinePayload = kMaxPacketBytes - 64;

absl::StatusOr<Fd> WritePayload(const std::string& bytes);
// Never waits for the sender. InvalidArgument unless `memfd` is one, of at most `most` bytes.
absl::StatusOr<std::string> ReadPayload(const Fd& memfd, size_t most);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_PAYLOAD_H_
