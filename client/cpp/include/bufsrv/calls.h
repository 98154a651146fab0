// Calls to a function that other processes serve under a name. See Client::Serve() and
// Client::MakeStub(). Beside the codes that client.h lists, a call may fail with:
//   kUnknown  the function failed, or the call killed three replicas; the message has the cause
#ifndef BUFSRV_CALLS_H_
#define BUFSRV_CALLS_H_

#include <functional>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "bufsrv/bundle.h"
#include "bufsrv/export.h"

namespace bufsrv {

namespace internal {
class Caller;
}  // namespace internal

// A request or a reply: one array, or what Python has as a flat dict of them.
using Arrays = std::variant<Array, KeyedArrays>;

struct ServeOptions {
  // The most calls that the function gets at once. If unset, it gets one request, as it was sent.
  std::optional<int64_t> max_batch = {};
  absl::Duration max_wait = {};  // how long a batch that is not full waits for more calls
  // Where the function gets its arrays. If unset, each stays on the device that its caller had.
  std::optional<Device> device = {};
};

// A served function. Its arguments are in C order, and are its own to change and to keep. It may
// return while its GPU work is still queued, on any stream. Its result is copied before it is
// called again. If it fails for a batch, the calls are tried singly.
//
// With a `max_batch`, calls with equal keys, shapes and dtypes are stacked along a new first axis,
// and the result's first axis is split.
using ServedFunction = std::function<absl::StatusOr<Arrays>(const Arrays& request)>;
// Gets the requests of any calls, and returns a reply or a failure for each, in the same order.
using ServedListFunction =
    std::function<std::vector<absl::StatusOr<Arrays>>(absl::Span<const Arrays> requests)>;

// Calls one name. Thread-safe, and copies share their memory. It goes on working in a forked child,
// and after a restart of the daemon.
class BUFSRV_EXPORT Stub {
 public:
  // Returns the function's reply, in C order, in memory of the caller's own. That is on the device
  // of the request's first array, or on the host if it has none.
  //
  // It reads the request after the GPU work that the process has queued, and again if a replica or
  // the daemon dies. So the function may run more than once. It waits for a replica, for memory and
  // for a daemon, up to `timeout` in all; the call is not started after that.
  absl::StatusOr<Arrays> Call(const Arrays& request,
                              absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  friend struct internal::Access;

  explicit Stub(std::shared_ptr<internal::Caller> caller) : caller_(std::move(caller)) {}

  std::shared_ptr<internal::Caller> caller_;
};

}  // namespace bufsrv

#endif  // BUFSRV_CALLS_H_
