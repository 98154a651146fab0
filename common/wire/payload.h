// Moves a call's messages through a memfd when they do not fit in a packet of the session socket.
#ifndef BUFSRV_COMMON_WIRE_PAYLOAD_H_
#define BUFSRV_COMMON_WIRE_PAYLOAD_H_

#include "absl/status/statusor.h"
#include "bufsrv/v1/session.pb.h"
#include "common/util/fd.h"

namespace bufsrv {

// Moves a large call's messages to a memfd, which must be sent with the packet. Returns an
// invalid descriptor, and changes nothing, if they fit.
absl::StatusOr<Fd> SpillPayload(v1::SessionMessage::Call& call);
// Undoes SpillPayload(). Never waits for the sender. InvalidArgument if `memfd` is not one, or has
// more than `most_bytes`.
absl::Status RestorePayload(v1::SessionMessage::Call& call, const Fd& memfd, size_t most_bytes);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_PAYLOAD_H_
