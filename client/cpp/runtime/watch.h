// Waits on channels' bells without a thread for each wait. This is what lets an event loop, or one
// thread, wait for many endpoints.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_WATCH_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_WATCH_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "common/ring/pages.h"

namespace bufsrv::internal {

// Has a thread of the library's call a function whenever a bell rings, until the Watch is
// destroyed. One thread serves 127 watches.
class Watch {
 public:
  // The function. Its result decides when it is next called: after kNothing, when the bell rings;
  // after kPending, within a millisecond; after kReady, in 100 ms. It delays the thread's other
  // watches, and may still be running when its Watch has been destroyed.
  using Look = std::function<ring::Readiness()>;

  // The first look comes at once. Fails if no thread can start.
  static absl::StatusOr<Watch> Start(std::shared_ptr<ring::Bell> bell, Look look);
  // Has every watch of the process look again, for a change that rings no bell.
  static void PokeAll();

  Watch(Watch&&) = default;
  Watch& operator=(Watch&&) = delete;
  // Never blocks.
  ~Watch();

  // Has this one look again.
  void Poke() const;

 private:
  struct Entry;
  class Watcher;
  struct Watchers;

  explicit Watch(std::shared_ptr<Entry> entry) : entry_(std::move(entry)) {}

  std::shared_ptr<Entry> entry_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_WATCH_H_
