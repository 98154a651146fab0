#ifndef BUFSRV_CLIENT_CPP_BUFFER_PENDING_GET_H_
#define BUFSRV_CLIENT_CPP_BUFFER_PENDING_GET_H_

#include <functional>
#include <memory>
#include <string>

#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {

// InvalidArgument for a bad name or timeout.
absl::StatusOr<v1::GetRequest> MakeGetRequest(const std::string& name, const GetOptions& options);

// A get that waits in the daemon, and takes no thread here. Destroying it before Finish() cancels
// it, and leaves no hold. Not thread-safe.
class PendingGet {
 public:
  // Never blocks. `notify` is as for Replies::Expect().
  static absl::StatusOr<std::unique_ptr<PendingGet>> Start(Session& session, v1::GetRequest request,
                                                           std::function<void()> notify);

  PendingGet(Session& session, uint64_t request, std::unique_ptr<PendingRequest> call)
      : session_(session.shared_from_this()), request_(request), call_(std::move(call)) {}
  PendingGet(PendingGet&&) = delete;
  ~PendingGet();

  // Waits for the reply if it has not come, and maps the buffer. Call it once.
  absl::StatusOr<Stored> Finish(const Interruption& interruption);

 private:
  const std::shared_ptr<Session> session_;
  const uint64_t request_;
  std::unique_ptr<PendingRequest> call_;  // null once a Hold has taken the request id over
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_PENDING_GET_H_
