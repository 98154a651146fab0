// What a process does for its channels between calls: it opens gates when GPU work ends, notices a
// failed context, and lets go of memory that the daemon has dropped.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_OPEN_ENDPOINTS_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_OPEN_ENDPOINTS_H_

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "client/cpp/channel/endpoint.h"
#include "client/cpp/channel/lease.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// Its thread sleeps for good while the process has no endpoint. Thread-safe.
class Warden {
 public:
  static Warden& Get();

  absl::Status Watch(const std::shared_ptr<Endpoint>& endpoint);
  std::vector<std::shared_ptr<Endpoint>> endpoints();

  // Opens the lease's gate once the work that `stream` names has ended, and meanwhile leaves a
  // token there. Never waits for the GPU. After a failure the gate is as it was.
  absl::Status OpenAfterWork(const Lease& lease, Stream stream);
  // The same for a destructor. If the work cannot be marked now, as during a graph capture, the
  // release is left to CatchUp().
  void Release(Lease lease, Stream stream);
  // For the start of a call.
  void CatchUp() {
    if (has_deferred_.load(std::memory_order_relaxed)) ReleaseDeferred();
  }

  // Opens the gates that are due. Returns whether any still wait.
  bool Sweep();

 private:
  struct Pending {
    Lease lease;
    Fence fence;
    uint32_t mark;
    bool on_board;  // the GPU will write the mark
  };

  static void Open(const Pending& pending);
  void Add(Pending pending);
  void ReleaseDeferred();
  // The process's GPU work will never end, so all its endpoints are lost.
  void Fail(const absl::Status& why);
  void Run();

  Mutex mutex_;
  CondVar wake_;
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::weak_ptr<Endpoint>> endpoints_ ABSL_GUARDED_BY(mutex_);
  std::deque<Pending> pending_ ABSL_GUARDED_BY(mutex_);
  bool idle_ ABSL_GUARDED_BY(mutex_) = false;  // the thread has no alarm
  std::vector<Lease> deferred_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_deferred_ = false;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_OPEN_ENDPOINTS_H_
