#ifndef BUFSRV_SERVER_MEMORY_PATIENCE_H_
#define BUFSRV_SERVER_MEMORY_PATIENCE_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace bufsrv::server {

// How long a request may wait.
struct Patience {
  // For the thread that serves every session, which must never be held up.
  static Patience AtOnce() { return {.at_once = true}; }

  absl::Duration timeout = {};  // for memory
  // Set by a caller that asks again and again, to when it first did. Where the request would wait
  // for memory, it then fails with WouldWait().
  std::optional<absl::Time> first_asked = {};
  // The request may not wait for the driver or the keeper either. If it would have to, it changes
  // nothing and fails with WouldWait().
  bool at_once = false;
};

inline absl::Status WouldWait() { return absl::AbortedError("the request would have to wait"); }

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_PATIENCE_H_
