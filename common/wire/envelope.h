// sendmsg() and recvmsg() on a Unix socket, with at most one descriptor. Both return as those do.
#ifndef BUFSRV_COMMON_WIRE_ENVELOPE_H_
#define BUFSRV_COMMON_WIRE_ENVELOPE_H_

#include <sys/types.h>

#include <span>

#include "common/util/fd.h"

namespace bufsrv {

// Sends `bytes`, and a copy of `descriptor` unless that is -1. Raises no SIGPIPE.
ssize_t SendWith(int socket, std::span<const char> bytes, int descriptor);
// Receives into `bytes`, and sets `descriptor` if one came. A packet that does not fit fails with
// EMSGSIZE.
ssize_t ReceiveWith(int socket, std::span<char> bytes, Fd& descriptor);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_ENVELOPE_H_
