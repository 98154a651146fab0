// How a program's writers and frames end when the program does: by its exit status.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_ENDING_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_ENDING_H_

#include <functional>

#include "absl/time/time.h"
#include "client/cpp/runtime/process.h"

namespace bufsrv::internal {

// How long an ending waits for queued GPU work, which may never end. What is unfinished then is
// lost.
inline constexpr absl::Duration kWorkWaitAfterSuccess = absl::Seconds(60);
inline constexpr absl::Duration kWorkWaitAfterFailure = absl::Seconds(5);

// Counts the gates that wait for this process's GPU work.
void CountPendingGates(int change);
// Waits until there is none, or for `limit`.
void AwaitPendingGates(absl::Duration limit);

// Why this thread is dropping something. `exceptions` is what std::uncaught_exceptions() gave when
// that was made.
Outcome JudgeDrop(Dropped what, int exceptions);

// Leaves `settle` until it is known whether the program has failed. Once exit() has told that, it
// runs at once.
void AwaitVerdict(Dropped what, std::function<void(bool failed)> settle);
// Runs all that wait. `is_final` is for the exit status, as against a guess.
void GiveVerdict(bool failed, bool is_final);
// Whether a signal has asked for the exit, so that frames are unfinished whatever the status is.
void SetExitIsSignalled(bool signalled);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_ENDING_H_
