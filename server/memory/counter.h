#ifndef BUFSRV_SERVER_MEMORY_COUNTER_H_
#define BUFSRV_SERVER_MEMORY_COUNTER_H_

#include <cstdint>

#include "common/util/mutex.h"

namespace bufsrv::server {

// The source of every id and version. Its numbers only grow, across restarts too. It starts from
// the clock, in microseconds. In case the clock is set back, it also keeps a ceiling in a file,
// above every number that it has given, and never starts below that. Thread-safe.
class Counter {
 public:
  // `file` is the descriptor of the ceiling's file, or -1 for none. The caller keeps it open.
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
