// An orphan is a daemon whose folder or socket has been deleted. It moves to a new temporary folder
// in /tmp, so that what it stores can still be reached. A library replaces an idle daemon of
// another version by making it an orphan (client/cpp/session/mismatch.h).
#ifndef BUFSRV_SERVER_PROCESS_ORPHANS_H_
#define BUFSRV_SERVER_PROCESS_ORPHANS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Makes a new folder for the daemon that started at `home`.
absl::StatusOr<Address> MakeOrphanFolder(const Address& home);

struct OrphanFolder {
  Address address;
  std::string home;
};
// Returns the folders of this user's orphans, including those of orphans that were killed.
std::vector<OrphanFolder> FindOrphanFolders();

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_ORPHANS_H_
