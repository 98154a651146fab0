#ifndef BUFSRV_CLIENT_CPP_BUFFER_PROGRESS_H_
#define BUFSRV_CLIENT_CPP_BUFFER_PROGRESS_H_

#include <string>

#include "absl/time/time.h"

namespace bufsrv::internal {

// A line on standard error, if that is a terminal and the work is large. It goes with the object.
class Progress {
 public:
  Progress(const std::string& name, int64_t total_bytes);
  Progress(Progress&&) = delete;
  ~Progress();

  void Show(int64_t done_bytes) const;

 private:
  const std::string name_;
  const int64_t total_bytes_;
  const bool visible_;
  const absl::Time start_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_PROGRESS_H_
