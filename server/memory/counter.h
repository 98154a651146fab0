#ifndef BUFSRV_SERVER_MEMORY_COUNTER_H_
#define BUFSRV_SERVER_MEMORY_COUNTER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "common/util/mutex.h"

namespace bufsrv::server {

// The source of every id and version. Its numbers only grow, across restarts too. It starts from
// the clock, in microseconds. In case the clock is set back, it also keeps a ceiling in a file,
// above every number that it has given, and never starts below that. The descriptor's offset has
// the ceiling too, so a serving process that inherits the descriptor gets the ceiling even if
// writes to the disk have been failing. Thread-safe.
class Counter {
 public:
  // `file` is the descriptor of the ceiling's file, or -1 for none. The caller keeps it open.
  explicit Counter(int file);

  // Returns a failure if the file cannot take a new ceiling. A daemon must not start then.
  static absl::Status CheckFile(int file);

  uint64_t Next();

 private:
  absl::Status RaiseCeiling() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int file_;
  Mutex mutex_;
  uint64_t last_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ceiling_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_COUNTER_H_
