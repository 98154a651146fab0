// The life of the serving process, which owns the memory and answers the clients.
#ifndef BUFSRV_SERVER_PROCESS_SERVING_PROCESS_H_
#define BUFSRV_SERVER_PROCESS_SERVING_PROCESS_H_

#include "common/wire/address.h"
#include "server/process/keeper.h"
#include "server/process/options.h"

namespace bufsrv::server {

// Restores the durable names, tells the keeper that it is ready, and serves clients. Returns after
// a signal, a Stop request or --idle-exit, or with the failure that kept it from starting.
// `signals` is a signalfd that is readable when it is time to stop.
absl::Status RunServingProcess(const Address& address, DaemonOptions options, Inheritance given,
                               const Fd& signals);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_SERVING_PROCESS_H_
