#ifndef BUFSRV_CLIENT_CPP_RUNTIME_CONTEXT_SYNC_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_CONTEXT_SYNC_H_

#include <cstdint>

#include "absl/status/statusor.h"

struct CUctx_st;

namespace bufsrv::internal {

// A mark in all the work that a context has queued, for drivers that cannot record one. A thread of
// the library's waits in cuCtxSynchronize(), and counts the waits that have ended. So this ends
// after the marked work, and perhaps after some that was queued later. Thread-safe.
class ContextSync {
 public:
  // The context must last as long as the process. If the thread is free, this returns once it is
  // waiting, so that a graph capture that the caller then starts is not broken.
  static ContextSync Start(CUctx_st* context);

  // As Fence::HasEnded(), but without a call to the driver.
  absl::StatusOr<bool> HasEnded() const;

 private:
  class Waiter;

  ContextSync(Waiter& waiter, uint64_t number) : waiter_(&waiter), number_(number) {}

  Waiter* waiter_;
  uint64_t number_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_CONTEXT_SYNC_H_
