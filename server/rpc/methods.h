// The one table of BufferService's methods. Both transports give their calls to it.
#ifndef BUFSRV_SERVER_RPC_METHODS_H_
#define BUFSRV_SERVER_RPC_METHODS_H_

#include <functional>
#include <string>

#include "server/rpc/call.h"
#include "server/store/store.h"

namespace bufsrv::server {

// What the methods' handlers work with. They only translate: the rules are the store's.
struct Service {
  Store& store;
  // Has a job run on a thread that may wait, after every session message that has been sent so far.
  // So the job sees the releases that other clients have sent. It must not wait itself.
  std::function<void(std::function<void()>)> post;
  // Makes the daemon exit.
  std::function<void()> stop;
};

// Starts a call, which is then finished at once, on a worker, or when what it is parked for comes.
// Never waits. An unknown method is Unimplemented.
void StartMethod(const Service& service, const std::string& method, const CallPtr& call);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_METHODS_H_
