// Translates between the catalog's durable entries and the keeper's records.
#ifndef BUFSRV_SERVER_PROCESS_DURABLE_H_
#define BUFSRV_SERVER_PROCESS_DURABLE_H_

#include "server/process/keeper_socket.h"
#include "server/store/store.h"

namespace bufsrv::server {

// Has the keeper preserve the entry, or with none forget the name. It is the Catalog::Journal.
absl::Status TellKeeper(KeeperSocket& keeper, const std::string& name, const Entry* entry);

// Fills a new store. A name whose GPU has gone is logged and forgotten.
absl::Status RestoreNames(KeptNames names, Store& store, KeeperSocket& keeper);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_DURABLE_H_
