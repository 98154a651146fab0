#ifndef BUFSRV_CLIENT_CPP_CHANNEL_READY_FLAG_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_READY_FLAG_H_

#include <atomic>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/ring/pages.h"
#include "common/util/fd.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// A descriptor that is readable while the last look has found something ready. Thread-safe.
class ReadyFlag {
 public:
  static absl::StatusOr<std::unique_ptr<ReadyFlag>> Make();

  explicit ReadyFlag(Fd event) : event_(std::move(event)) {}

  int descriptor() const { return event_.get(); }
  // Looks under the flag's lock, so that an earlier look cannot overrule a later one.
  ring::Outlook Update(absl::FunctionRef<ring::Outlook()> look);
  // Makes it readable until the next Update(), which must follow. It takes no lock.
  void Raise();

 private:
  const Fd event_;
  std::atomic<bool> was_raised_ = false;
  Mutex mutex_;
  bool is_set_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_READY_FLAG_H_
