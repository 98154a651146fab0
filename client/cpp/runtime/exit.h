// What the library does when its process calls exit(). A forked child runs only its own tasks.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_EXIT_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_EXIT_H_

#include "absl/functional/function_ref.h"

namespace bufsrv::internal {

// Both steps must end in bounded time.
struct ExitTask {
  // Runs among the exit handlers, while CUDA is still there.
  void (*early)();
  // Runs after all of those, and after the program's static destructors. It must not need CUDA.
  void (*late)() = [] {};
};
// Tasks run newest first.
void AddExitTask(ExitTask task);

// For the library's own threads: runs `work`, and holds exit() up meanwhile. False, and runs
// nothing, once exit() has begun to take CUDA down.
bool UnlessExiting(absl::FunctionRef<void()> work);
// Call it after a call to the CUDA runtime, so that our exit handler runs before the runtime's.
void GuardExit();

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_EXIT_H_
