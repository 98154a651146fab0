#ifndef BUFSRV_COMMON_RING_END_REASON_H_
#define BUFSRV_COMMON_RING_END_REASON_H_

#include <cstdint>

namespace bufsrv {

// How an endpoint ends. The values are those of Detach.Reason in session.proto.
enum class EndReason : uint8_t {
  kClosed,         // on purpose
  kLost,           // as if its process had died
  kOpenCancelled,  // its opening failed or was interrupted, so the stream is left as it was
};

// How a reader's use of a queue's frame ends.
enum class FrameOutcome : uint8_t {
  kDone,           // It is acknowledged.
  kDoneWithViews,  // The same, and its GPU work has ended, but views still use the memory.
  kFailed,         // It returns, and counts as a failure of this reader.
  kUnfinished,     // It returns.
  kUnseen,         // It returns, and keeps its place.
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_RING_END_REASON_H_
