#ifndef BUFSRV_MODE_H_
#define BUFSRV_MODE_H_

#include <cstdint>

namespace bufsrv {

// Who gets a channel's frames.
enum class Mode : uint8_t {
  // Every reader that was attached when the frame was sent; with none, the first to come.
  kBroadcast,
  // One reader, and another if that one dies holding it.
  kQueue,
  // Readers take the newest, and a writer overwrites the oldest that nobody holds.
  kLatest,
};

constexpr const char* ModeName(Mode mode) {
  return mode == Mode::kBroadcast ? "broadcast" : mode == Mode::kQueue ? "queue" : "latest";
}

}  // namespace bufsrv

#endif  // BUFSRV_MODE_H_
