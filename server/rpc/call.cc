#include "server/rpc/call.h"

#include <spdlog/spdlog.h>

#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::server {

Call::Outcomes& Call::outcomes() {
  static constinit Outcomes counts = {};
  return counts;
}

Call::~Call() {
  if (stream_ == nullptr) return;
  Finish(cancellation_.is_cancelled() ? absl::CancelledError("the caller has given up")
                                      : Unavailable("the daemon is stopping"));
}

absl::StatusOr<bool> Call::Read(google::protobuf::MessageLite& request) {
  if (std::string bytes; stream_->Read(bytes)) {
    if (request.ParseFromString(bytes)) return true;
    return Invalid("the request is malformed");
  }
  if (cancellation_.is_cancelled()) return absl::CancelledError("the caller has given up");
  return false;
}

void Call::Finish(const absl::Status& status, Fd descriptor) {
  if (is_counted_) ++outcomes()[status.raw_code()];
  if (!status.ok()) spdlog::debug("refused a request: {}", Printable(status.message()));
  std::exchange(stream_, nullptr)->End(status, std::move(descriptor));
}

}  // namespace bufsrv::server
