// One client's session with one run of a daemon.
#ifndef BUFSRV_CLIENT_CPP_SESSION_SESSION_H_
#define BUFSRV_CLIENT_CPP_SESSION_SESSION_H_

#include <atomic>
#include <memory>
#include <vector>

#include "client/cpp/runtime/completion_queue.h"
#include "client/cpp/session/call.h"
#include "client/cpp/session/mapping_cache.h"
#include "client/cpp/session/methods.h"
#include "client/cpp/session/relayed_call.h"
#include "common/util/trace.h"
#include "common/wire/messages.h"
#include "common/wire/payload.h"

namespace bufsrv::internal {

// Makes requests, and releases what they hold. A request takes a short cut, or goes over gRPC; in a
// forked child the session socket relays it instead. Each follows every release that is due, so
// that the daemon has seen those first.
//
// Clients, buffers and endpoints share it. Its thread reads the session socket and unmaps memory.
// That thread ends the session once this object is gone and the last release is sent, so nobody
// ever waits for it. Thread-safe.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static absl::StatusOr<std::shared_ptr<Session>> Open(const Address& address,
                                                       const Interruption& interruption);
  // For opening references: a session that this process has with the daemon that has that id, else
  // one with the daemon at the address. A new one is kept for the next time, and is passive: it
  // does not put off the daemon's idle exit.
  static absl::StatusOr<std::shared_ptr<Session>> Shared(const Address& address,
                                                         uint64_t daemon_id = 0,
                                                         const Interruption& interruption = {});

  Session(std::unique_ptr<RpcLink> link, std::shared_ptr<Connection> connection);
  ~Session();

  const Address& address() const { return link_->address(); }
  Connection& connection() const { return *connection_; }
  MappingCache& mappings() const { return *mappings_; }

  // Both give a new request id. The second also puts it in a message.
  uint64_t NewRequest() { return ++last_request_; }
  uint64_t NewRequest(v1::Holder& holder);

  // Makes an RPC with one reply.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Ask(rpc::Unary<Request, Response> method, const Request& request,
                               const Interruption& interruption = {}) {
    ASSIGN_OR_RETURN(const auto stub, PrepareRpc(request.ByteSizeLong(), interruption));
    if (stub == nullptr) {
      ASSIGN_OR_RETURN(const auto relayed, Relay(method.name, request));
      RETURN_IF_ERROR(relayed->Await(interruption));
      return relayed->template Finish<Response>();
    }
    Call call(*connection_, interruption);
    Response response;
    const auto reader = (*stub.*method.start)(&call.context, request, &call.queue);
    reader->Finish(&response, &call.status, &call);
    call.Await();
    RETURN_IF_ERROR(OutcomeOf(call));
    return response;
  }

  // The same, for an RPC in which the daemon's kernels use memory that `operands` keeps. Nothing
  // stops those, so after an interruption `operands` lives on until they have ended. A small
  // request is relayed, which is quicker.
  template <typename Request, typename Response>
  absl::StatusOr<Response> AskAbout(std::shared_ptr<void> operands,
                                    rpc::Unary<Request, Response> method, const Request& request,
                                    const Interruption& interruption) {
    struct Running {
      Running(Connection& connection, const Interruption& interruption)
          : call(connection, interruption) {}

      std::shared_ptr<void> session;
      std::shared_ptr<void> operands;
      Call call;
      Response response;
      std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> reader;
    };
    const size_t bytes = request.ByteSizeLong();
    ASSIGN_OR_RETURN(const auto stub, PrepareRpc(bytes, interruption));
    if (stub == nullptr || bytes < kMaxInlinePayload) {
      const Trace trace("wait for the daemon");
      ASSIGN_OR_RETURN(const std::shared_ptr<RelayedCall> relayed, Relay(method.name, request));
      absl::Status interrupted = relayed->Await(interruption.ForUrgentWork());
      if (interrupted.ok()) return relayed->template Finish<Response>();
      using Kept = std::pair<std::shared_ptr<void>, std::shared_ptr<void>>;
      KeepUntil([relayed] { relayed->Await({}).IgnoreError(); },
                std::make_shared<Kept>(shared_from_this(), std::move(operands)));
      return interrupted;
    }
    auto running = std::make_shared<Running>(*connection_, interruption);
    running->session = shared_from_this();
    running->operands = std::move(operands);
    Call& call = running->call;
    running->reader = (*stub.*method.start)(&call.context, request, &call.queue);
    running->reader->Finish(&running->response, &call.status, &call);
    if (absl::Status interrupted = call.AwaitWithoutCancelling(); !interrupted.ok()) {
      call.Outlast(std::move(running));
      return interrupted;
    }
    RETURN_IF_ERROR(OutcomeOf(call));
    return std::move(running->response);
  }

  // Makes an RPC with a stream of replies, and returns them all.
  template <typename Request, typename Response>
  absl::StatusOr<std::vector<Response>> ReadAll(rpc::Streaming<Request, Response> method,
                                                const Request& request,
                                                const Interruption& interruption) {
    ASSIGN_OR_RETURN(const auto stub, PrepareRpc(request.ByteSizeLong(), interruption));
    if (stub == nullptr) {
      ASSIGN_OR_RETURN(const auto relayed, Relay(method.name, request));
      RETURN_IF_ERROR(relayed->Await(interruption));
      return relayed->template FinishAll<Response>();
    }
    Call call(*connection_, interruption);
    const auto reader = (*stub.*method.start)(&call.context, request, &call.queue, &call);
    std::vector<Response> pages;
    while (call.Await()) reader->Read(&pages.emplace_back(), &call);
    if (!pages.empty()) pages.pop_back();  // the read that found the end
    reader->Finish(&call.status, &call);
    call.Await();
    RETURN_IF_ERROR(OutcomeOf(call));
    return pages;
  }

  // Starts an RPC over the session socket. Never blocks. See RelayedCall::Start().
  absl::StatusOr<std::unique_ptr<RelayedCall>> Relay(const char* method,
                                                     const google::protobuf::MessageLite& request,
                                                     std::function<void()> on_reply = nullptr);

  // Sends a request over the session socket. The reply is empty if the daemon wants the RPC.
  absl::StatusOr<Connection::Reply> TryShortcut(uint64_t request, const v1::SessionMessage& message,
                                                const Interruption& interruption);
  // Publishes by the short cut, or else by the RPC.
  absl::StatusOr<v1::PublishResponse> Publish(v1::PublishRequest request,
                                              const Interruption& interruption);
  // Gives the buffer with this id its table.
  absl::Status MakeBundle(uint64_t buffer, const BundleTable& table,
                          const Interruption& interruption);

  // Releases a hold once the work that `stream` names has ended, and keeps its memory mapped until
  // then. Never blocks. During a graph capture, the release is left to this session's next request,
  // or once the session is gone, to the process's next call.
  void ReleaseAfterWork(uint64_t request, std::shared_ptr<Region> region, Device device,
                        Stream stream);
  // Sends the releases whose work has ended. Returns whether any still wait for the GPU.
  bool SendDueReleases();
  // Waits for those, but only for some seconds, since their work may depend on the caller.
  absl::Status AwaitDelayedReleases(const Interruption& interruption);
  // Marks the work of the releases that a capture has put off.
  void RetryDeferred() { deferred_->Retry(); }

 private:
  // Comes before a request: sends every release that is due.
  absl::Status CatchUp(const Interruption& interruption);
  // Both give null if calls are relayed. The second catches up first.
  absl::StatusOr<std::shared_ptr<Stub>> ConnectRpc();
  absl::StatusOr<std::shared_ptr<Stub>> PrepareRpc(size_t bytes, const Interruption& interruption);
  absl::Status OutcomeOf(const Call& call);

  std::unique_ptr<RpcLink> link_;
  const std::shared_ptr<Connection> connection_;
  const std::shared_ptr<MappingCache> mappings_;
  std::unique_ptr<DeferredCompletions> deferred_ = std::make_unique<DeferredCompletions>();
  std::atomic<uint64_t> last_request_ = 0;
};

// InvalidArgument if it is negative.
absl::StatusOr<double> TimeoutToWire(absl::Duration timeout);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_SESSION_H_
