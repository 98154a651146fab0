// Who may talk to whom over the daemon's sockets.
#ifndef BUFSRV_COMMON_WIRE_TRUST_H_
#define BUFSRV_COMMON_WIRE_TRUST_H_

#include <sys/socket.h>

#include <optional>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv {

ucred PeerOf(int socket);

// For the daemon, which serves its own user, root, and the members of `group`.
absl::Status CheckClient(int socket, std::optional<gid_t> group);

// For a client, since anyone can make a folder under /tmp first. A daemon is trusted if it runs as
// the caller or as root; or as the owner of a folder that is open to one of the caller's groups, or
// for root, of one that could not have been planted.
absl::Status CheckDaemon(int socket, const Address& address);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_TRUST_H_
