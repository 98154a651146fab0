#include "server/rpc/methods.h"

#include "common/util/status.h"
#include "server/rpc/handlers.h"

namespace bufsrv::server {
namespace {

using Handler = std::function<absl::Status(const CallPtr&)>;

void RunHandler(const Handler& handler, const CallPtr& call) {
  if (const absl::Status status = handler(call); !status.ok()) call->Finish(status);
}

absl::Status Reply(Call& call, const google::protobuf::MessageLite& response) {
  call.Write(response);
  call.Finish(absl::OkStatus());
  return absl::OkStatus();
}

// Returns a handler that reads the first request, and passes the call and the request to `handle`.
template <typename Request, typename Handle>
Handler WithRequest(Handle handle) {
  return [handle](const CallPtr& call) -> absl::Status {
    Request request;
    ASSIGN_OR_RETURN(const bool has_request, call->Read(request));
    return has_request ? handle(call, std::move(request)) : Invalid("the call needs a message");
  };
}

// The next three adapt the three kinds of function in handlers.h.

template <typename Request, typename Response>
Handler Unary(Store& store, absl::Status (*handle)(Store&, const Request&, Response&)) {
  return WithRequest<Request>([&store, handle](const CallPtr& call, const Request& request) {
    Response response;
    const absl::Status status = handle(store, request, response);
    // ReplaceSlot's holder is a writer that an earlier call has made.
    if constexpr (requires { request.holder(); } &&
                  !std::is_same_v<Request, v1::ReplaceSlotRequest>) {
      handlers::ReleaseOnCancel(store, request.holder(), *call);
    }
    return status.ok() ? Reply(*call, response) : status;
  });
}

template <typename Request>
Handler Streaming(Store& store, absl::Status (*handle)(Store&, Request, Call&)) {
  return WithRequest<std::decay_t<Request>>([&store, handle](const CallPtr& call, auto request) {
    call->Finish(handle(store, std::move(request), *call));
    return absl::OkStatus();
  });
}

template <typename Request>
Handler Parking(Store& store, absl::Status (*handle)(Store&, const Request&, const CallPtr&)) {
  return WithRequest<Request>([&store, handle](const CallPtr& call, const Request& request) {
    return handle(store, request, call);
  });
}

}  // namespace

Methods::Methods(Store& store, Post post, const std::function<void()>& stop)
    : store_(store), post_(std::move(post)) {
  const auto stop_daemon = [stop](const CallPtr& call) {
    stop();
    return Reply(*call, v1::StopResponse());
  };
  handlers_ = {
      // These run on the thread that has read the call, and may park it.
      {"Claim", Unary(store, handlers::Claim)},
      {"Get", Parking(store, handlers::Get)},
      {"Hold", Parking(store, handlers::Hold)},
      {"Open", Parking(store, handlers::Open)},
      {"Share", Parking(store, handlers::Share)},
      {"Stop", stop_daemon},
      {"Survey", Unary(store, handlers::Survey)},
      // These move to a worker if they need the driver or the keeper.
      {"Allocate", WithRequest<v1::AllocateRequest>(std::bind_front(&Methods::Allocate, this))},
      {"Publish", WithRequest<v1::PublishRequest>(std::bind_front(&Methods::Publish, this))},
      // These may wait for the GPU, the keeper or their caller, or take long.
      {"Convert", OnWorker(Unary(store, handlers::Convert))},
      {"Copy", OnWorker(Unary(store, handlers::Copy))},
      {"Delete", OnWorker(Unary(store, handlers::Delete))},
      {"Evict", OnWorker(Unary(store, handlers::Evict))},
      {"GetContents", OnWorker(Streaming(store, handlers::GetContents))},
      {"List", OnWorker(Streaming(store, handlers::List))},
      {"ListChannels", OnWorker(Streaming(store, handlers::ListChannels))},
      {"MakeBundle", OnWorker(Streaming(store, handlers::MakeBundle))},
      {"OpenWriter", OnWorker(Unary(store, handlers::OpenWriter))},
      {"Read", OnWorker(Streaming(store, handlers::Read))},
      {"ReplaceSlot", OnWorker(Unary(store, handlers::ReplaceSlot))},
      {"Resize", OnWorker(Unary(store, handlers::Resize))},
      {"Stack", OnWorker(Unary(store, handlers::Stack))},
      {"Stat", OnWorker(Unary(store, handlers::Stat))},
      {"Stats", OnWorker(Unary(store, handlers::Stats))},
      {"Write", OnWorker(Streaming(store, handlers::Write))},
  };
}

void Methods::Start(const std::string& method, const CallPtr& call) const {
  const auto found = handlers_.find(method);
  if (found != handlers_.end()) return RunHandler(found->second, call);
  call->Finish(absl::UnimplementedError("there is no method " + Quote(method)));
}

Handler Methods::OnWorker(Handler handler) const {
  return [this, handler = std::move(handler)](const CallPtr& call) {
    post_([handler, call] { RunHandler(handler, call); });
    return absl::OkStatus();
  };
}

absl::Status Methods::Allocate(const CallPtr& call, const v1::AllocateRequest& request) const {
  v1::Buffer response;
  ASSIGN_OR_RETURN(const bool is_done, handlers::AllocateFromPool(store_, request, response));
  if (!is_done)
    return OnWorker(std::bind_front(handlers::Allocate, std::ref(store_), request))(call);
  handlers::ReleaseOnCancel(store_, request.holder(), *call);
  return Reply(*call, response);
}

absl::Status Methods::Publish(const CallPtr& call, const v1::PublishRequest& request) const {
  v1::PublishResponse response;
  ASSIGN_OR_RETURN(const bool is_done,
                   handlers::Publish(store_, request, /*unless_durable=*/true, response));
  if (is_done) return Reply(*call, response);
  return OnWorker([this, request](const CallPtr& same_call) {
    v1::PublishResponse published;
    RETURN_IF_ERROR(
        handlers::Publish(store_, request, /*unless_durable=*/false, published).status());
    return Reply(*same_call, published);
  })(call);
}

}  // namespace bufsrv::server
