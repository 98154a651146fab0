// Translates between the catalog's durable entries and the keeper's records.
#ifndef BUFSRV_SERVER_PROCESS_DURABLE_H_
#define BUFSRV_SERVER_PROCESS_DURABLE_H_

#include "server/process/keeper_socket.h"
#include "server/store/store.h"

namespace bufsrv::server {

// Has the keeper store `entry` under `name`, or forget the name if `entry` is null. Returns when
// the keeper has answered. This is the daemon's Catalog::Journal.
absl::Status TellKeeper(KeeperSocket& keeper, const std::string& name, const Entry* entry);

// Puts the names that the keeper preserved into a new Store, after a restart. A name whose GPU has
// gone is logged and forgotten.
absl::Status RestoreNames(KeptNames names, Store& store, KeeperSocket& keeper);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_DURABLE_H_
