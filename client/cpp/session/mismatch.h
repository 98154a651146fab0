// What the library does about a daemon that has another protocol number.
//
// The library cannot use that daemon's session, and has no gRPC. So `program`,
// the bufsrv command, asks the daemon for its version and for what it stores.
#ifndef BUFSRV_CLIENT_CPP_SESSION_MISMATCH_H_
#define BUFSRV_CLIENT_CPP_SESSION_MISMATCH_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::internal {

// The failure for a daemon whose first message has this protocol number. It is Unavailable.
absl::Status Mismatch(const Address& address, uint32_t protocol);
bool IsMismatch(const absl::Status& status);

// Adds the daemon's version to a failure that Mismatch() made, if `program` can find it out.
absl::Status AddDaemonVersion(const absl::Status& mismatch, const std::string& program,
                              const Address& address);

// Makes the daemon leave its folder, if a library started it, its protocol is not ours, and it has
// no client and stores nothing. Returns false if the daemon is sure to stay. True means that
// connecting again may succeed: the daemon is leaving, or only has clients, which may be other
// libraries that are finding the same mismatch.
//
// The daemon is not stopped. Its session socket is deleted, so it becomes an orphan, and exits once
// it is idle (server/process/runtime_folder.h). A client that gets in at the last moment therefore
// keeps its session and its data.
bool DisplaceIfIdle(const std::string& program, const Address& address);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_MISMATCH_H_
