// Decides when a reader stays awake for a frame that is being filled.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_VIGIL_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_VIGIL_H_

#include <atomic>

#include "common/ring/notice.h"

namespace bufsrv::internal {

// Only a reader that uploads its frames heeds notices, since waking it takes half as long as an
// upload. And it needs a core to spare: a thread that has yielded its core gets it back far later
// than a sleeper is woken, and one that keeps it may hold up the writer. So each time that it loses
// its core, or stays awake in vain, it ignores the notices of more frames.
//
// Thread-safe, though threads that race may miscount.
class Vigil {
 public:
  using Clock = ring::Notice::Clock;

  explicit Vigil(ring::Notice& notice) : notice_(notice) {}

  // Call it for each frame that a blocking call receives.
  void CountFrame(bool is_pinned);
  // How long the reader may sleep now. If not at all, it should yield, look, and ask again.
  Clock::duration LongestSleep();

 private:
  void ReviewLastYield();

  ring::Notice& notice_;
  std::atomic<bool> has_asked_ = false;
  std::atomic<Clock::time_point> yielded_at_;  // zero once it is reviewed
  std::atomic<int> frames_to_ignore_ = 0;
  std::atomic<int> last_ignored_ = 1;  // shrinks again with each frame that goes well
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_VIGIL_H_
