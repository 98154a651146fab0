#include "client/cpp/session/rpc_link.h"

#include "common/util/status.h"
#include "common/util/text.h"
#include "common/wire/rpc.h"

namespace bufsrv::internal {

bool RpcLink::IsAtItsAddress() const {
  return session_socket_ && IdOfFile(address_.session_socket()) == session_socket_;
}

absl::StatusOr<std::shared_ptr<Stub>> RpcLink::Connect() {
  MutexLock lock(&mutex_);
  if (!is_in_doubt_) return stub_;
  const auto channel = OpenChannel(address_);
  if (channel.ok() && IsAtItsAddress()) stub_ = v1::BufferService::NewStub(*channel);
  if (stub_ == nullptr) {
    RETURN_IF_ERROR(channel.status());
    return Unavailable("the daemon at ", Quote(address_.folder()), " has just come or gone");
  }
  is_in_doubt_ = false;
  return stub_;
}

void RpcLink::NoteFailure() {
  MutexLock lock(&mutex_);
  is_in_doubt_ = true;
}

}  // namespace bufsrv::internal
