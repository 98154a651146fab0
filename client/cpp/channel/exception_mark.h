#ifndef BUFSRV_CLIENT_CPP_CHANNEL_EXCEPTION_MARK_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_EXCEPTION_MARK_H_

#include <exception>

namespace bufsrv::internal {

// Records a thread's C++ exceptions when an endpoint is opened or a frame received, so that only
// later ones count as its failure.
class ExceptionMark {
 public:
  // Whether a later exception is unwinding this thread's stack.
  bool IsUnwinding() const { return std::uncaught_exceptions() > in_flight_; }
  // The same, or the thread is in a handler of one.
  bool IsFailing() const {
    const std::exception_ptr handled = std::current_exception();
    return IsUnwinding() || (handled != nullptr && handled != handled_);
  }

 private:
  const int in_flight_ = std::uncaught_exceptions();
  const std::exception_ptr handled_ = std::current_exception();
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_EXCEPTION_MARK_H_
