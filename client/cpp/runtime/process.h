// What the library has to know about the process that it lives in: forks, exit, and the language
// above it.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_

#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/util/fd.h"

namespace bufsrv::internal {

// Set once, before any other call. Both run on the thread that called the library.
struct Hooks {
  // Whether a wait should end, as on Ctrl-C.
  bool (*interrupted)() = [] { return false; };
  // Whether the thread is capturing a CUDA graph. CUDA cannot say, but the frameworks can.
  bool (*capturing)() = [] { return false; };
};
Hooks& hooks();

// Unavailable in a child forked after a session was opened. There, the library must touch no lock,
// no gRPC and no CUDA.
absl::Status CheckNotForked();
bool IsForked();

// Opens a socket that forked children close, so that its closing means that this process has gone.
absl::StatusOr<Fd> OpenUninherited(absl::FunctionRef<absl::StatusOr<Fd>()> open);
// Call it before closing that socket.
void ForgetUninherited(int fd);

// In a forked child, lets go of what is the parent's without running its destructor.
template <typename T>
void Abandon(T object) {
  [[maybe_unused]] const T* const abandoned = new T(std::move(object));
}

// Starts a detached thread that takes none of the program's signals.
absl::Status StartThread(std::function<void()> run);

// For the library's own threads: runs `work`, and holds exit() up meanwhile. False, and runs
// nothing, once exit() has begun to take CUDA down.
bool UnlessExiting(absl::FunctionRef<void()> work);
// Makes exit() heed UnlessExiting(). Call it after a call to the CUDA runtime, so that our exit
// handler runs before the runtime's.
void GuardExit();

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_
