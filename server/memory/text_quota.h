#ifndef BUFSRV_SERVER_MEMORY_TEXT_QUOTA_H_
#define BUFSRV_SERVER_MEMORY_TEXT_QUOTA_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace bufsrv::server {

// Bounds what clients make the daemon remember beside their arrays: metadata, origins, long names
// and bundles' tables. Thread-safe.
class TextQuota {
 public:
  // It allows as many bytes as the host's buffers may have, and at least 16 MiB.
  explicit TextQuota(int64_t host_limit);

  // Counts that many more bytes, or fewer if it is negative. ResourceExhausted, and counts nothing,
  // if they do not fit.
  absl::Status TryAdd(int64_t bytes);
  // The same, whether they fit or not.
  void Add(int64_t bytes) { used_ += bytes; }

 private:
  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_TEXT_QUOTA_H_
