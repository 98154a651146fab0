// What the library has to know about the process that it lives in: forks, exit, and the language
// above it.
#ifndef BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_
#define BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_

#include <atomic>
#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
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

// Why a wait must end early. Waits look every kWaitSlice.
class Interruption {
 public:
  static constexpr absl::Duration kWaitSlice = absl::Milliseconds(50);

  Interruption() = default;
  // `object` is what the flag closes, such as "client".
  Interruption(const std::atomic<bool>& closed, const char* object)
      : closed_(&closed), object_(object) {}

  absl::Status Check() const;

 private:
  const std::atomic<bool>* closed_ = nullptr;
  const char* object_ = "";
};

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

// For the end of a program: closes every writer and reader, or reports them lost.
absl::Status EndChannels(bool lost);

// Starts a detached thread that takes none of the program's signals.
absl::Status StartThread(std::function<void()> run);

// For our own threads: runs `work`, unless exit() has begun to take CUDA down, and holds exit() up
// meanwhile. It guards only from the first GuardExit() on, which must follow a CUDA runtime call.
void UnlessExiting(absl::FunctionRef<void()> work);
void GuardExit();

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_RUNTIME_PROCESS_H_
