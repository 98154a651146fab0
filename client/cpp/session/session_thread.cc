#include "client/cpp/session/session_thread.h"

#include "client/cpp/runtime/exit.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {

class SessionThread::Release final : public Completion {
 public:
  Release(std::shared_ptr<SessionThread> thread, uint64_t request, std::shared_ptr<Region> region)
      : thread_(std::move(thread)), request_(request), region_(std::move(region)) {
    ++thread_->unsent_releases_;
  }

 private:
  bool OnPending(const Fence& /*fence*/, Stream /*stream*/) override {
    ++thread_->delayed_releases_;
    is_delayed_ = true;
    return false;
  }

  void Finish(const absl::Status& /*work*/) override {
    Connection& connection = *thread_->connection_;
    // After the release, the daemon may ask for an unmap, and the cache can do that only if nobody
    // else shares the region. So drop our share first. But the cache has no share of a Window, nor
    // of anything once the daemon is gone. Dropping ours would unmap, which waits for the
    // destructor.
    if (connection.alive() && region_.use_count() > 1) region_.reset();
    connection.Release(request_);
    if (is_delayed_) --thread_->delayed_releases_;
    if (--thread_->unsent_releases_ == 0 && thread_->is_closing_) connection.Wake();
  }

  const std::shared_ptr<SessionThread> thread_;
  const uint64_t request_;
  std::shared_ptr<Region> region_;
  bool is_delayed_ = false;
};

absl::Status SessionThread::Start() {
  return StartThread([self = shared_from_this()] { self->Run(); });
}

void SessionThread::Close() {
  is_closing_ = true;
  connection_->Wake();
  // The daemon frees what a session has mapped when it ends, so GPU memory must be unmapped first.
  if (!mappings_.has_gpu_memory() && unsent_releases_ == 0) connection_->ShutDownIfFlushed();
}

std::shared_ptr<Completion> SessionThread::NewRelease(uint64_t request,
                                                      std::shared_ptr<Region> region) {
  return std::make_shared<Release>(shared_from_this(), request, std::move(region));
}

void SessionThread::Run() {
  Connection& connection = *connection_;
  for (GrowingNap nap;;) {
    const bool is_closing = is_closing_;
    const bool all_released = unsent_releases_ == 0;
    connection.ReadMessages();
    bool unmap_waits = false;
    const auto drop_and_unmap = [&] {
      connection.replies().DropAbandoned();
      unmap_waits =
          mappings_.UnmapUnwanted(is_closing || !connection.alive(), has_delayed_releases());
    };
    // What is left must not be destroyed while CUDA goes down.
    while (!UnlessExiting(drop_and_unmap)) pause();
    const bool flushed = connection.TryFlush();
    if (is_closing && all_released && !unmap_waits && flushed) {
      return connection.ShutDownIfFlushed();
    }
    // Nothing reports that the GPU is idle, so while an unmap waits for that, the thread polls.
    const absl::Duration longest = unmap_waits ? nap.Next() : absl::InfiniteDuration();
    if (const bool woken = connection.Sleep(!flushed, longest); woken) nap = {};
  }
}

}  // namespace bufsrv::internal
