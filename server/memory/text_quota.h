#ifndef BUFSRV_SERVER_MEMORY_TEXT_QUOTA_H_
#define BUFSRV_SERVER_MEMORY_TEXT_QUOTA_H_

#include <algorithm>
#include <atomic>

#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::server {

// Bounds what clients make the daemon remember beside their arrays: metadata, origins, long names
// and bundles' tables. Thread-safe.
class TextQuota {
 public:
  // It allows as many bytes as the host's buffers may have, and at least 16 MiB.
  explicit TextQuota(int64_t host_limit) : limit_(std::max<int64_t>(host_limit, 16 << 20)) {}

  // Counts that many more bytes, or fewer if it is negative. ResourceExhausted, and counts nothing,
  // if they do not fit.
  absl::Status TryAdd(int64_t bytes) {
    const int64_t before = used_.fetch_add(bytes);
    if (bytes <= 0 || before + bytes <= limit_) return absl::OkStatus();
    used_ -= bytes;
    return absl::ResourceExhaustedError(absl::StrCat(
        "no room for ", FormatBytes(bytes),
        " more of names, metadata and bundles' tables: they have ", FormatBytes(before),
        ", and their limit is ", FormatBytes(limit_), " (see --memory-limit); delete some names"));
  }
  // The same, whether they fit or not.
  void Add(int64_t bytes) { used_ += bytes; }

 private:
  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_TEXT_QUOTA_H_
