// Requests that the session socket answers in place of gRPC. They run on the thread that serves
// every session, so whatever could wait, and every refusal, is left to the RPC: the reply then
// stays empty, and nothing has changed.
#ifndef BUFSRV_SERVER_RPC_SHORTCUTS_H_
#define BUFSRV_SERVER_RPC_SHORTCUTS_H_

#include "bufsrv/v1/session.pb.h"
#include "server/store/store.h"

namespace bufsrv::server {

// Answers a `get`, `allocate`, `open` or `publish` of the session.
v1::SessionMessage TakeShortcut(Store& store, uint64_t session, const v1::SessionMessage& message);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_SHORTCUTS_H_
