#ifndef BUFSRV_COMMON_WIRE_PROTOCOL_H_
#define BUFSRV_COMMON_WIRE_PROTOCOL_H_

#include <cstdint>

namespace bufsrv {

// The number of all that only the library and the daemon share: the session's messages
// (session.proto), the calls that need a session, and the channels' pages (common/ring/pages.h). A
// library uses no daemon that has another number. Raise it with every change to any of those.
inline constexpr uint32_t kProtocol = 3;

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_PROTOCOL_H_
