// Who may talk to whom over the daemon's sockets.
#ifndef BUFSRV_COMMON_WIRE_TRUST_H_
#define BUFSRV_COMMON_WIRE_TRUST_H_

#include <sys/socket.h>

#include <optional>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv {

// Returns the pid, uid and gid of the socket's peer. On failure they are 0, -1 and -1.
ucred PeerOf(int socket);

// Called by the daemon. OK if the peer is the daemon's own user, root, or a member of `group`;
// otherwise PermissionDenied.
absl::Status CheckClient(int socket, std::optional<gid_t> group);

// Called by a client, since anyone can make a folder under /tmp first. OK if the daemon runs as the
// caller's user. Except at the default folder, also OK if it runs as root, or as the folder's
// owner where only that owner can write to the folder and either:
//   * the folder is open to one of the caller's groups; or
//   * the caller is root, and the folder's parent is not writable by everyone.
// Otherwise PermissionDenied.
absl::Status CheckDaemon(int socket, const Address& address);

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_WIRE_TRUST_H_
