#include "server/rpc/call.h"

#include <spdlog/spdlog.h>

#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::server {

Call::~Call() {
  if (!status_) {
    status_ = cancellation_.is_cancelled() ? absl::CancelledError("the caller has given up")
                                           : Unavailable("the daemon is stopping");
  }
  if (is_counted_) ++outcomes[status_->raw_code()];
  if (!status_->ok()) spdlog::debug("refused a request: {}", Printable(status_->message()));
  stream_->End(*status_, std::move(descriptor_));
}

absl::StatusOr<bool> Call::Read(google::protobuf::MessageLite& request) {
  if (std::string bytes; stream_->Read(bytes)) {
    if (request.ParseFromString(bytes)) return true;
    return Invalid("the request is malformed");
  }
  if (cancellation_.is_cancelled()) return absl::CancelledError("the caller has given up");
  return false;
}

}  // namespace bufsrv::server
