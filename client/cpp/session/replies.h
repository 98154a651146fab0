#ifndef BUFSRV_CLIENT_CPP_SESSION_REPLIES_H_
#define BUFSRV_CLIENT_CPP_SESSION_REPLIES_H_

#include <functional>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "bufsrv/v1/session.pb.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

struct Reply {
  v1::SessionMessage::Call message;
  Fd descriptor;
};

// Pairs a session's replies with the requests that wait for them, by request id. Thread-safe.
class Replies {
 public:
  // Call it before the request is sent. Take() or Abandon() must follow. `notify` may be null. It
  // is called under a lock when the reply has come or none can, so it must only signal.
  void Expect(uint64_t request, std::function<void()> notify);
  // Waits up to `timeout` until the reply has come or none can. Returns whether that is so.
  bool Wait(uint64_t request, absl::Duration timeout);
  // Stops expecting the reply, and returns it if it has come.
  std::optional<Reply> Take(uint64_t request);
  // Stops waiting for the reply, and keeps `kept` until it has come or none can.
  void Abandon(uint64_t request, std::shared_ptr<void> kept);
  // Drops what need not be kept any more. That may unmap, so only the session's thread calls it.
  void DropAbandoned();

  // Gives a reply to its request, and drops one that is not expected. Returns whether
  // DropAbandoned() now has something to drop.
  bool Deliver(Reply reply);
  // Says that no more replies can come.
  void Close();
  // Calls every `notify` now, so that its caller finds that the client has been closed.
  void NotifyAll();

 private:
  struct Expected {
    std::function<void()> notify;
    std::optional<Reply> reply = {};
  };

  bool IsOver(uint64_t request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return is_closed_ || expected_[request].reply;
  }

  Mutex mutex_;
  CondVar came_;
  absl::flat_hash_map<uint64_t, Expected> expected_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, std::shared_ptr<void>> abandoned_ ABSL_GUARDED_BY(mutex_);
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_REPLIES_H_
