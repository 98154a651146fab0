// One connection to one run of a daemon: the gRPC channel, and the connection beside it.
#ifndef BUFSRV_CLIENT_CPP_SESSION_SESSION_H_
#define BUFSRV_CLIENT_CPP_SESSION_SESSION_H_

#include <atomic>
#include <memory>

#include "bufsrv/v1/bufsrv.grpc.pb.h"
#include "client/cpp/buffer/access.h"
#include "client/cpp/session/connection.h"
#include "common/wire/messages.h"
#include "common/wire/rpc.h"

namespace bufsrv::internal {

using Stub = v1::BufferService::Stub;

// A call that can be interrupted, which gRPC's blocking calls cannot.
class Call {
 public:
  Call(const Connection& connection, const Interruption& interruption)
      : connection_(connection), interruption_(interruption) {}
  ~Call();

  // Waits for the one operation that was started, and returns its `ok`.
  bool Await();
  // The call's outcome, once `status` has been filled in.
  absl::Status Outcome() const;

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  grpc::Status status;

 private:
  const Connection& connection_;
  const Interruption& interruption_;
  absl::Status ended_by_;
};

// Thread-safe. Every Buffer shares the session that it came from.
class Session : public std::enable_shared_from_this<Session> {
 public:
  template <typename Request, typename Response>
  using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*)(
      grpc::ClientContext*, const Request&, grpc::CompletionQueue*);

  static absl::StatusOr<std::shared_ptr<Session>> Open(const Address& address,
                                                       const Interruption& interruption);
  // For opening references: a session that this process has with the address, else one that is then
  // kept for the next time.
  static absl::StatusOr<std::shared_ptr<Session>> Shared(const Address& address);

  Session(Address address, std::shared_ptr<Connection> connection);
  ~Session();

  const Address& address() const { return address_; }
  Connection& connection() const { return *connection_; }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Ask(Method<Request, Response> method, const Request& request,
                               const Interruption& interruption = {}) {
    if (const size_t bytes = request.ByteSizeLong(); bytes > kMaxMessageBytes) {
      return Invalid("the request has ", bytes, " bytes and the limit is ", kMaxMessageBytes);
    }
    RETURN_IF_ERROR(connection_->CatchUp(interruption));
    Call call(*connection_, interruption);
    Response response;
    const auto reader = (*stub_.*method)(&call.context, request, &call.queue);
    reader->Finish(&response, &call.status, &call);
    call.Await();
    RETURN_IF_ERROR(call.Outcome());
    return response;
  }

  // Asks for a buffer, with a new hold, and maps it.
  template <typename Request>
  absl::StatusOr<Buffer> Acquire(Method<Request, v1::Buffer> method, Request& request,
                                 const Interruption& interruption = {}) {
    const uint64_t hold = NewRequest(*request.mutable_holder());
    return Adopt(hold, Ask(method, request, interruption), interruption);
  }

  // The same, by the session socket's short cut where that will do.
  absl::StatusOr<Buffer> Get(v1::GetRequest request, const Interruption& interruption);
  absl::StatusOr<Buffer> Allocate(v1::AllocateRequest request, const Interruption& interruption);
  absl::StatusOr<Buffer> OpenBuffer(v1::OpenRequest request, const Interruption& interruption);
  absl::StatusOr<v1::PublishResponse> Publish(v1::PublishRequest request,
                                              const Interruption& interruption);

  absl::Status MakeBundle(uint64_t buffer, const BundleTable& table,
                          const Interruption& interruption);

  // Runs `acquire` for new memory. What the caller has let go of, but whose GPU work has yet to
  // end, is as good as free. So a lack of memory waits for it, though not for ever: the work may
  // depend on the caller.
  absl::StatusOr<Buffer> AcquireNew(absl::FunctionRef<absl::StatusOr<Buffer>()> acquire,
                                    const Interruption& interruption);

  template <typename Request, typename Response>
  using Streaming = std::unique_ptr<grpc::ClientAsyncReader<Response>> (Stub::*)(
      grpc::ClientContext*, const Request&, grpc::CompletionQueue*, void*);

  template <typename Request, typename Response>
  absl::StatusOr<std::vector<Response>> ReadAll(Streaming<Request, Response> method,
                                                const Request& request,
                                                const Interruption& interruption) {
    RETURN_IF_ERROR(connection_->CatchUp(interruption));
    Call call(*connection_, interruption);
    const auto reader = (*stub_.*method)(&call.context, request, &call.queue, &call);
    std::vector<Response> pages;
    while (call.Await()) reader->Read(&pages.emplace_back(), &call);
    if (!pages.empty()) pages.pop_back();  // the read that found the end
    reader->Finish(&call.status, &call);
    call.Await();
    RETURN_IF_ERROR(call.Outcome());
    return pages;
  }

  uint64_t NewRequest() { return ++last_hold_; }
  uint64_t NewRequest(v1::Holder& holder);

 private:
  // Empty if the daemon wants the RPC.
  absl::StatusOr<v1::SessionMessage::Reply> TryShortcut(uint64_t hold,
                                                        const v1::SessionMessage& message,
                                                        const Interruption& interruption);
  // `request` lies in `message`.
  template <typename Request>
  absl::StatusOr<Buffer> AcquireSoon(Method<Request, v1::Buffer> method, Request& request,
                                     const v1::SessionMessage& message,
                                     const Interruption& interruption);
  absl::StatusOr<Buffer> Adopt(uint64_t id, absl::StatusOr<v1::Buffer> reply,
                               const Interruption& interruption);

  const Address address_;
  const std::shared_ptr<Connection> connection_;
  std::unique_ptr<Stub> stub_;
  std::atomic<uint64_t> last_hold_ = 0;
};

// A Buffer's owner: the daemon's promise not to reuse the memory.
struct Hold final : Owner {
  // `buffer` is usable.
  static const Hold& Of(const Buffer& buffer) { return *Access::OwnerOf(buffer)->hold(); }

  Hold(std::shared_ptr<Session> session, uint64_t id) : session(std::move(session)), id(id) {}
  ~Hold() override;
  absl::Status CheckUsable() const override { return CheckNotForked(); }
  const Hold* hold() const override { return this; }
  std::byte* data() const { return region ? region->data() + facts.allocation_offset() : nullptr; }

  const std::shared_ptr<Session> session;
  const uint64_t id;
  v1::Buffer facts;                          // as the daemon sent them, less the metadata
  std::shared_ptr<const BundleTable> table;  // a bundle's, if they came with the facts
  int64_t nbytes = 0;                        // of the array that they describe
  Device device = Device::Cpu();
  std::shared_ptr<Region> region;
};

// Refers to the buffer's view in a request of `session`, which need not be its own.
absl::Status DescribeSource(const Buffer& buffer, const Session& session, v1::Source& out);

absl::StatusOr<double> TimeoutToWire(absl::Duration timeout);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_SESSION_SESSION_H_
