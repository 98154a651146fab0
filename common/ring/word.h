// Word and Bell, the two types that a channel's shared pages are made of. Both start as zero bytes.
#ifndef BUFSRV_COMMON_RING_WORD_H_
#define BUFSRV_COMMON_RING_WORD_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <utility>

namespace bufsrv::ring {

// A test hook that runs before each access to shared memory, and normally does nothing. The
// protocol's test defines its own Step(), to pause or kill an endpoint there.
#ifdef BUFSRV_RING_STEPS
void Step();
#else
inline void Step() {}
#endif

// An atomic 64-bit word in shared memory. Every access is sequentially consistent: the protocol
// often stores one word and then loads another, and relies on a peer that does the reverse seeing
// one of the two stores.
class Word {
 public:
  uint64_t Load() const {
    Step();
    return value_.load();
  }
  void Store(uint64_t value) {
    Step();
    value_.store(value);
  }
  // Stores `value` if the word has `expected`. Returns whether it did.
  bool Replace(uint64_t expected, uint64_t value) {
    Step();
    return value_.compare_exchange_strong(expected, value);
  }
  // Returns the new value.
  uint64_t Increment(uint64_t by = 1) {
    Step();
    return value_ += by;
  }
  void SetBits(uint64_t bits) {
    Step();
    value_ |= bits;
  }
  void ClearBits(uint64_t bits) {
    Step();
    value_ &= ~bits;
  }

 private:
  std::atomic<uint64_t> value_;
};

// A futex in shared memory, by which one process wakes others. A waiter calls Listen(), checks its
// condition once more, and then calls Sleep(). Ring() makes a system call only if someone has
// listened since the last ring, so a killed waiter costs just one.
class Bell {
 public:
  uint32_t Listen() {
    Step();
    return state_.fetch_or(kListening) | kListening;
  }
  // Sleeps until the bell rings, for at most `limit`. Returns at once if it has rung since Listen()
  // returned `heard`.
  void Sleep(uint32_t heard, std::chrono::nanoseconds limit);
  // The same for up to kMostBells at once: it returns when any has rung. Before Linux 5.16 it hears
  // only the last, and so returns within a millisecond.
  static constexpr size_t kMostBells = 128;
  static void SleepOnAny(std::span<const std::pair<Bell*, uint32_t>> heard,
                         std::chrono::nanoseconds limit);

  // Whether the bell has rung since Listen() returned `heard`.
  bool HasRung(uint32_t heard) const { return state_.load() != heard; }

  void Ring() {
    Step();
    uint32_t state = state_.load();
    // Adding one clears the bit. If that fails, someone else is ringing.
    if ((state & kListening) != 0 && state_.compare_exchange_strong(state, state + 1)) Wake();
  }
  // Wakes every sleeper, whether or not the listening bit is set. So it also wakes those whom a
  // process was about to wake when it was killed.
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
