// Calls over the session socket.
#ifndef BUFSRV_CLIENT_CPP_SESSION_CALL_H_
#define BUFSRV_CLIENT_CPP_SESSION_CALL_H_

#include <functional>
#include <memory>
#include <vector>

#include "client/cpp/session/connection.h"

namespace bufsrv::internal {

// A call that has been sent. Destroying it before its reply has come cancels it. Not thread-safe.
class PendingCall {
 public:
  // Sends a call with one request, or a stream of them. Never blocks. `notify` is as for
  // Replies::Expect(). InvalidArgument if a request is over the limit on messages.
  static absl::StatusOr<std::unique_ptr<PendingCall>> Start(
      std::shared_ptr<Connection> connection, const char* method,
      absl::Span<const google::protobuf::MessageLite* const> requests,
      std::function<void()> notify = nullptr);
  PendingCall(std::shared_ptr<Connection> connection, uint64_t id)
      : connection_(std::move(connection)), id_(id) {}
  PendingCall(PendingCall&&) = delete;
  ~PendingCall();

  // Keeps `object` until the reply has come, even if the call is cancelled first.
  void KeepUntilReply(std::shared_ptr<void> object) { kept_ = std::move(object); }
  // Waits for the reply, as Connection::Await() does, and returns it or the failure that it
  // reports. Unavailable if the daemon goes. With `may_not_come`, it gives DeadlineExceeded right
  // at the deadline. Call it once.
  absl::StatusOr<Reply> Finish(const Interruption& interruption, bool may_not_come = false);

 private:
  const std::shared_ptr<Connection> connection_;
  const uint64_t id_;
  std::shared_ptr<void> kept_;
  bool is_finished_ = false;
};

// Makes a call, and does as PendingCall::Finish(). Unlike Session::Call(), it never needs CUDA.
absl::StatusOr<Reply> Exchange(std::shared_ptr<Connection> connection, const char* method,
                               const google::protobuf::MessageLite& request,
                               const Interruption& interruption, bool may_not_come = false);

// Asks for the descriptor of the allocation in which the request `holder` holds a buffer.
absl::StatusOr<Fd> RequestDescriptor(const std::shared_ptr<Connection>& connection, uint64_t holder,
                                     const Interruption& interruption);

// Both parse a reply: its responses, or its only one.
template <typename Response>
absl::StatusOr<std::vector<Response>> ParseAll(const absl::StatusOr<Reply>& reply) {
  RETURN_IF_ERROR(reply.status());
  std::vector<Response> responses;
  for (const std::string& bytes : reply->message.messages()) {
    if (!responses.emplace_back().ParseFromString(bytes)) {
      return Unavailable("the daemon's reply is malformed");
    }
  }
  return responses;
}
template <typename Response>
absl::StatusOr<Response> ParseOne(const absl::StatusOr<Reply>& reply) {
  RETURN_IF_ERROR(reply.status());
  absl::StatusOr<Response> response(absl::in_place);
  const auto& messages = reply->message.messages();
  if (messages.size() == 1 && response->ParseFromString(messages[0])) return response;
  return Unavailable("the daemon's reply is malformed");
}

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_CALL_H_
