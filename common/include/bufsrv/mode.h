#ifndef BUFSRV_MODE_H_
#define BUFSRV_MODE_H_

#include <cstdint>

namespace bufsrv {

// Who gets a channel's frames.
enum class Mode : uint8_t {
  // Each frame goes to every reader that was attached when it was sent. If none was, it waits for
  // the first reader to attach.
  kBroadcast,
  // Each frame goes to one reader, and to another if that reader dies holding it.
  kQueue,
  // Readers take the newest frame, and a writer overwrites the oldest frame that nobody holds.
  kLatest,
};

constexpr const char* ModeName(Mode mode) {
  return mode == Mode::kBroadcast ? "broadcast" : mode == Mode::kQueue ? "queue" : "latest";
}

}  // namespace bufsrv

#endif  // BUFSRV_MODE_H_
