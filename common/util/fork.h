// State that is safe across fork(). A forked child has its parent's objects but none of its other
// threads, so any lock among them may stay locked for ever. The child leaves those objects alone,
// and makes its own.
#ifndef BUFSRV_COMMON_UTIL_FORK_H_
#define BUFSRV_COMMON_UTIL_FORK_H_

#include <atomic>
#include <cstdint>
#include <utility>

namespace bufsrv {

// How many forks lie between this process and the one that loaded the library.
uint32_t Generation();

// The process, and the moment among its forks, in which an object was made.
class Birth {
 public:
  Birth();

  // Whether this process has the object from a parent.
  bool is_inherited() const { return generation_ != Generation(); }
  // Whether a child may have it too.
  bool has_forked_since() const;

 private:
  uint32_t generation_;
  uint64_t fork_steps_;
};

// A T for each process: a forked child gets a new one, and never destroys its parent's. It takes no
// lock, so threads that race may each construct a T, of which one is kept. Thread-safe.
template <typename T>
class PerProcess {
 public:
  T& Get() {
    Entry* known = entry_.load(std::memory_order_acquire);
    if (known != nullptr && !known->birth.is_inherited()) return known->value;
    auto* const fresh = new Entry(known);
    if (entry_.compare_exchange_strong(known, fresh)) return fresh->value;
    delete fresh;
    return known->value;
  }

  // Destroys this process's T. There is no destructor, so that a static one needs no guard.
  void Destroy() {
    const Entry* const entry = entry_.load();
    if (entry != nullptr && !entry->birth.is_inherited()) delete entry_.exchange(nullptr);
  }

 private:
  struct Entry {
    explicit Entry(const Entry* parents) : parents(parents) {}

    const Entry* parents;  // so that a leak checker can reach it
    Birth birth;
    T value;
  };

  std::atomic<Entry*> entry_ = nullptr;
};

// The process's one T, which is never destroyed.
template <typename T>
T& OnePerProcess() {
  static constinit PerProcess<T> instance;
  return instance.Get();
}

// Lets go of what is the parent's without running its destructor.
template <typename T>
void Abandon(T object) {
  [[maybe_unused]] const T* const abandoned = new T(std::move(object));
}

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_FORK_H_
