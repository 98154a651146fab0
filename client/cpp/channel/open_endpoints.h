#ifndef BUFSRV_CLIENT_CPP_CHANNEL_OPEN_ENDPOINTS_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_OPEN_ENDPOINTS_H_

#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/channel/endpoint.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// All of this process's open writers and readers. While there is any, its thread wakes every 40 ms,
// to look for a failed CUDA context and to let go of memory that the daemon has dropped.
// Thread-safe.
class OpenEndpoints {
 public:
  static OpenEndpoints& Get();

  // It keeps no endpoint alive. Fails if its thread cannot start.
  absl::Status Add(const std::shared_ptr<Endpoint>& endpoint);

  // Closes the session's endpoints, as Endpoint::Close() does each.
  absl::Status Close(const Session& session, std::optional<bool> failed);
  // Reports every endpoint lost, because the process's GPU work will never end. Never blocks.
  void Fail(const absl::Status& why);

 private:
  // Returns the open endpoints, and forgets those that have ended.
  std::vector<std::shared_ptr<Endpoint>> List();
  void Run();

  Mutex mutex_;
  CondVar added_;
  bool has_thread_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::weak_ptr<Endpoint>> endpoints_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_OPEN_ENDPOINTS_H_
