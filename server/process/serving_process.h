// The life of the serving process, which owns the memory and answers the clients.
#ifndef BUFSRV_SERVER_PROCESS_SERVING_PROCESS_H_
#define BUFSRV_SERVER_PROCESS_SERVING_PROCESS_H_

#include "server/process/keeper_socket.h"
#include "server/process/startup.h"

namespace bufsrv::server {

// What it takes over from its keeper.
struct Inheritance {
  KeeperSocket& keeper;
  KeptNames names;
  Fd signals;   // a signalfd: time to stop
  Fd requests;  // the two listening sockets
  Fd sessions;
};

// Returns when it has stopped.
absl::Status RunServingProcess(const Address& address, DaemonOptions options, Inheritance given);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_SERVING_PROCESS_H_
