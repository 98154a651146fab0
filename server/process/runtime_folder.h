#ifndef BUFSRV_SERVER_PROCESS_RUNTIME_FOLDER_H_
#define BUFSRV_SERVER_PROCESS_RUNTIME_FOLDER_H_

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/util/fd.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// OK if the address is a real folder (no symbolic link) that this user owns and nobody else can
// write to. A failure says how to mend it.
absl::Status CheckFolder(const Address& address);

// Makes the folder if need be, checks it, locks it, and removes the sockets that a dead daemon
// left. The lock lasts until the returned file is closed.
absl::StatusOr<Fd> ClaimFolder(const Address& address);

// Lets a group's members reach the folder and its sockets. Call it after the sockets are made.
absl::Status OpenToGroup(const Address& address, gid_t group);

void RemoveSockets(const Address& address);

// Waits until no daemon holds the folder's lock. Returns false if `timeout` runs out first.
bool AwaitUnclaimed(const Address& address, absl::Duration timeout);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_RUNTIME_FOLDER_H_
