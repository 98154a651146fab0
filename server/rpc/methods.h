// The one table of BufferService's methods. Both transports give their calls to it.
#ifndef BUFSRV_SERVER_RPC_METHODS_H_
#define BUFSRV_SERVER_RPC_METHODS_H_

#include <functional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "bufsrv/v1/bufsrv.pb.h"
#include "server/rpc/call.h"
#include "server/store/store.h"

namespace bufsrv::server {

// The handlers only translate: the rules are the store's. Thread-safe.
class Methods {
 public:
  // Has a job run on a thread that may wait, after every session message that has been sent so far.
  // So the job sees the releases that other clients have sent. It must not wait itself.
  using Post = std::function<void(std::function<void()>)>;

  // `stop` makes the daemon exit.
  Methods(Store& store, Post post, const std::function<void()>& stop);

  // Starts a call, which is then finished at once, on a worker, or when what it is parked for
  // comes. Never waits. An unknown method is Unimplemented.
  void Start(const std::string& method, const CallPtr& call) const;

 private:
  // A handler that returns a failure has not finished its call. Any other has, or has parked it.
  using Handler = std::function<absl::Status(const CallPtr&)>;

  // Returns a handler that runs `handler` on a worker.
  Handler OnWorker(Handler handler) const;

  absl::Status Allocate(const CallPtr& call, const v1::AllocateRequest& request) const;
  absl::Status Publish(const CallPtr& call, const v1::PublishRequest& request) const;

  Store& store_;
  const Post post_;
  absl::flat_hash_map<std::string, Handler> handlers_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_METHODS_H_
