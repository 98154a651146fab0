// What the library has to know about the process that it lives in: forks, threads, exceptions, and
// the language above it.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_

#include <exception>
#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/util/fd.h"
#include "common/util/fork.h"

namespace bufsrv::internal {

// Set once, before any other call. All run on the thread that called the library.
struct Hooks {
  // Whether a wait should end, as on Ctrl-C.
  bool (*interrupted)() = [] { return false; };
  // Whether the thread is capturing a CUDA graph. CUDA cannot say, but the frameworks can.
  bool (*capturing)() = [] { return false; };
  // Whether an exception of the language is unwinding the thread's stack.
  bool (*unwinding)() = [] { return false; };
};
Hooks& hooks();

// Records a thread's C++ exceptions when an endpoint is opened or a frame received, so that only
// later ones count as its failure.
class ExceptionMark {
 public:
  // Whether a later exception is unwinding this thread's stack.
  bool IsUnwinding() const { return std::uncaught_exceptions() > in_flight_; }
  // Whether a later exception is unwinding the stack, or is being handled.
  bool IsFailing() const {
    const std::exception_ptr handled = std::current_exception();
    return IsUnwinding() || (handled != nullptr && handled != handled_);
  }

 private:
  const int in_flight_ = std::uncaught_exceptions();
  const std::exception_ptr handled_ = std::current_exception();
};

// Opens a socket that forked children close, so that its closing means that this process has gone.
absl::StatusOr<Fd> OpenUninherited(absl::FunctionRef<absl::StatusOr<Fd>()> open);
// Call it before closing that socket.
void ForgetUninherited(int fd);

// Starts a detached thread that takes none of the program's signals.
absl::Status StartThread(std::function<void()> run);
// Whether StartThread() has started the calling thread.
bool OnLibraryThread();

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_
