#ifndef BUFSRV_SERVER_MEMORY_COUNTER_H_
#define BUFSRV_SERVER_MEMORY_COUNTER_H_

#include <cstdint>

#include "common/util/mutex.h"

namespace bufsrv::server {

// The source of every id and version. Its numbers only grow, across restarts too: it starts from
// the clock, in microseconds, and in case the clock is set back it also keeps a number above all
// that it has given in a file. Thread-safe.
class Counter {
 public:
  // `file` is borrowed, and may be -1.
  explicit Counter(int file);

  uint64_t Next();

 private:
  const int file_;
  Mutex mutex_;
  uint64_t last_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t recorded_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_COUNTER_H_
