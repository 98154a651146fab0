#ifndef BUFSRV_CLIENT_CPP_SESSION_SESSION_THREAD_H_
#define BUFSRV_CLIENT_CPP_SESSION_SESSION_THREAD_H_

#include <atomic>
#include <memory>

#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/session/mapping_cache.h"

namespace bufsrv::internal {

// A session's background work. The thread reads and flushes the socket, and unmaps memory. After
// Close() it ends the session once the last release has been sent, so nobody waits for it.
// Thread-safe.
class SessionThread : public std::enable_shared_from_this<SessionThread> {
 public:
  explicit SessionThread(const std::shared_ptr<Connection>& connection)
      : connection_(connection), mappings_(connection) {}

  absl::Status Start();
  // Says that no request will follow.
  void Close();

  MappingCache& mappings() { return mappings_; }
  // Returns a completion that releases a hold, and keeps `region` mapped until then.
  std::shared_ptr<Completion> NewRelease(uint64_t request, std::shared_ptr<Region> region);
  // Whether any of those waits for GPU work that is still running.
  bool has_delayed_releases() const { return delayed_releases_ > 0; }

 private:
  class Release;

  void Run();

  const std::shared_ptr<Connection> connection_;
  MappingCache mappings_;
  std::atomic<bool> is_closing_ = false;
  std::atomic<int64_t> unsent_releases_ = 0;
  std::atomic<int64_t> delayed_releases_ = 0;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_SESSION_THREAD_H_
