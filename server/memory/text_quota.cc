#include "server/memory/text_quota.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/util/text.h"

namespace bufsrv::server {

TextQuota::TextQuota(int64_t host_limit) : limit_(std::max<int64_t>(host_limit, 16 << 20)) {}

absl::Status TextQuota::TryAdd(int64_t bytes) {
  if (const int64_t before = used_.fetch_add(bytes); bytes > 0 && before + bytes > limit_) {
    used_ -= bytes;
    return absl::ResourceExhaustedError(absl::StrCat(
        "no room for ", FormatBytes(bytes),
        " more of names, metadata and bundles' tables: they have ", FormatBytes(before),
        ", and their limit is ", FormatBytes(limit_), " (see --memory-limit); delete some names"));
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::server
