// What a writer and a reader have in common: how they wait, and how they end.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_ENDPOINT_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_ENDPOINT_H_

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "client/cpp/channel/attachment.h"
#include "client/cpp/runtime/process.h"
#include "client/cpp/runtime/watch.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// The base of WriterImpl and ReaderImpl. It owns the attachment until the endpoint ends; after
// that, every call fails. Destroying it without End() leaves the stream as it was. Thread-safe.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  virtual ~Endpoint() = default;

  // Whether it is a parent process's. If so, every call fails, and closing it does nothing.
  bool is_inherited() const { return birth_.is_inherited(); }
  bool ended() const { return ended_; }
  bool Uses(const Session& session) const { return &session == session_; }

  // Returns kLost if `failed` is true, or is unset and this thread is unwinding from or handling an
  // exception. Otherwise kClosed.
  EndReason ReasonToClose(std::optional<bool> failed) const {
    return (failed ? *failed : exceptions_.IsFailing()) ? EndReason::kLost : EndReason::kClosed;
  }

  // Ends the endpoint, and returns its guard, or null if it had ended before. The daemon hears of
  // the end once the guard is dropped, and the published frames have finished. Never blocks.
  std::shared_ptr<DetachGuard> End(EndReason reason) {
    return End(reason, Invalid("the ", role_, " is closed"));
  }
  // Drops what End() gave, waits for the GPU work of the frames, and returns when the daemon has
  // heard or is found to be silent. If that work lasts beyond `deadline`, the endpoint is lost.
  static absl::Status Detach(std::shared_ptr<DetachGuard> guard, absl::Time deadline);
  // End(), and then Detach(). That has a deadline only if the endpoint is lost anyway.
  absl::Status Close(std::optional<bool> failed);
  // Close(false), but it fails if the endpoint does not end well: if it is a parent process's, has
  // been lost, or has no daemon or channel left.
  absl::Status CloseWell();
  // Reports the endpoint lost at once. Its later calls fail with `why`.
  void Fail(const absl::Status& why);

  // Lets go of the memory that the daemon has dropped since the last call. Only one thread may call
  // it.
  void PruneIfChanged();

  // Whether a reader could receive, or a writer lend, without waiting. It may ask the daemon, and
  // fails as those calls would.
  virtual absl::StatusOr<ring::Readiness> Peek() = 0;
  // Calls `notify`, on a thread of the library's, once Peek() gives kReady or fails. It may be
  // called again, even just after the Watch has gone, and must only signal.
  absl::StatusOr<Watch> WhenReady(std::function<void()> notify);

  // Returns `result`, with the operation and the channel's name added to a failure.
  template <typename Result>
  Result Named(const char* operation, Result result) const {
    if (result.ok()) return result;
    return Annotate(absl::StrCat(operation, " on ", Quote(name_)), std::move(result));
  }

 protected:
  // `bell` rings when Peek()'s result may have changed.
  Endpoint(const char* role, std::string name, const std::shared_ptr<Attachment>& attachment,
           std::shared_ptr<ring::Bell> bell);

  // Lets go of the memory that the daemon has dropped.
  virtual void Prune() = 0;
  // Called once, when the endpoint ends: drops its memory.
  virtual void OnEnd(EndReason reason) = 0;

  // Starts a call, or fails if the endpoint has ended. Another thread may end it meanwhile, so the
  // call gets its own share of the attachment, and if it asks, of the guard.
  absl::StatusOr<std::shared_ptr<Attachment>> Enter(std::shared_ptr<DetachGuard>* guard = nullptr);
  absl::Status CheckOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return why_ended_; }

  // Calls `look` until it gives kReady, and sleeps on the bell meanwhile. False if the time runs
  // out first.
  using Look = absl::FunctionRef<absl::StatusOr<ring::Readiness>()>;
  absl::StatusOr<bool> Await(const Attachment& attachment, absl::Duration timeout, Look look);
  // Like Await(), but a wait with no timeout calls `is_stuck` each second, and returns false if
  // that gives true.
  absl::StatusOr<bool> AwaitUnlessStuck(const Attachment& attachment, absl::Duration timeout,
                                        Look look, absl::FunctionRef<bool()> is_stuck);

  const Interruption& interruption() const { return interruption_; }
  ring::ChannelPage& page() const { return *page_; }
  const std::shared_ptr<ring::Bell>& bell() const { return bell_; }

  mutable Mutex mutex_;

 private:
  std::shared_ptr<DetachGuard> End(EndReason reason, const absl::Status& why);
  absl::Status CheckNotInherited() const;
  absl::Status CheckChannel(const Attachment& attachment) const;

  const Birth birth_;
  const ExceptionMark exceptions_;
  const char* const role_;
  const std::string name_;
  const Session* const session_;
  const std::shared_ptr<ring::ChannelPage> page_;
  uint64_t pruned_version_ = 0;  // of the page
  std::atomic<bool> ended_ = false;
  const Interruption interruption_{ended_, role_};
  std::atomic<std::chrono::nanoseconds> next_spin_;  // how long the next wait spins

  std::shared_ptr<DetachGuard> guard_ ABSL_GUARDED_BY(mutex_);  // null once it has ended
  absl::Status why_ended_ ABSL_GUARDED_BY(mutex_);
  absl::Status ended_well_ ABSL_GUARDED_BY(mutex_);  // or why not
  const std::shared_ptr<ring::Bell> bell_;
};

absl::Status Deleted();

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_ENDPOINT_H_
