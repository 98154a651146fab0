// The two things that a channel's shared pages are made of. Both start as zero bytes.
#ifndef BUFSRV_COMMON_RING_WORD_H_
#define BUFSRV_COMMON_RING_WORD_H_

#include <atomic>
#include <chrono>
#include <cstdint>

namespace bufsrv::ring {

// Comes before each access to shared memory. The protocol's test builds the ring with its own, to
// stop an endpoint there.
#ifdef BUFSRV_RING_STEPS
void Step();
#else
inline void Step() {}
#endif

// Every access is sequentially consistent: the protocol often stores one word and then loads
// another, and relies on a peer that does the reverse seeing one of the two stores.
class Word {
 public:
  uint64_t Load() const { return Step(), value_.load(); }
  void Store(uint64_t value) { Step(), value_.store(value); }
  bool Replace(uint64_t expected, uint64_t value) {
    return Step(), value_.compare_exchange_strong(expected, value);
  }
  // Returns the new value.
  uint64_t Increment() { return Step(), ++value_; }

 private:
  std::atomic<uint64_t> value_;
};

// A futex. A waiter calls Listen(), looks once more at what it waits for, and then sleeps. Ringing
// costs no system call unless someone has listened, and a killed waiter costs one.
class Bell {
 public:
  uint32_t Listen() { return Step(), state_.fetch_or(kListening) | kListening; }
  // Returns at once if the bell has rung since Listen() returned `heard`.
  void Sleep(uint32_t heard, std::chrono::nanoseconds limit);
  bool HasRung(uint32_t heard) const { return state_.load() != heard; }

  void Ring() {
    Step();
    uint32_t state = state_.load();
    // Adding one clears the bit. If that fails, someone else is ringing.
    if ((state & kListening) != 0 && state_.compare_exchange_strong(state, state + 1)) Wake();
  }
  // Also wakes those whom a process was about to wake when it was killed.
  void RingAgain() {
    state_ += 2;
    Wake();
  }

 private:
  static constexpr uint32_t kListening = 1;

  void Wake();

  std::atomic<uint32_t> state_;
};

}  // namespace bufsrv::ring

#endif  // BUFSRV_COMMON_RING_WORD_H_
