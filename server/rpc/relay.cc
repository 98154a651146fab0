#include "server/rpc/relay.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "common/wire/payload.h"

namespace bufsrv::server {
namespace {

v1::RelayedResult ResultOf(const absl::Status& failure) {
  v1::RelayedResult result;
  result.set_error_code(failure.raw_code());
  result.set_error(std::string(failure.message()));
  return result;
}

absl::StatusOr<v1::RelayedCall> ReadCall(const v1::SessionMessage::Relay& message,
                                         const Fd& descriptor) {
  constexpr size_t kMostBytes = size_t{512} << 20;  // twice the largest table
  ASSIGN_OR_RETURN(const std::string bytes,
                   message.has_call() ? message.call() : ReadPayload(descriptor, kMostBytes));
  v1::RelayedCall call;
  if (!call.ParseFromString(bytes) || call.messages().empty()) {
    return Invalid("a relayed call needs a method and a message");
  }
  // Hold never ends, and Read's whole array would have to wait here.
  const std::string& method = call.method();
  if (method == "Hold" || method == "Read" || method.size() > 64 ||
      !std::ranges::all_of(method, absl::ascii_isalpha)) {
    return Invalid("the method ", Quote(method), " cannot be relayed");
  }
  return call;
}

}  // namespace

// It has one operation at a time, with itself as the tag: it writes each request, and then reads
// each response.
struct Relay::Call {
  // Starts the next operation, given the last one's `ok`. False once the call is over.
  bool Advance(bool ok) {
    if (stage == kFinishing) return false;
    if (stage == kWriting && ok && written < request.messages_size()) {
      const grpc::Slice slice(request.messages(written));
      buffer = grpc::ByteBuffer(&slice, 1);
      ++written < request.messages_size() ? stream->Write(buffer, this)
                                          : stream->WriteLast(buffer, {}, this);
    } else if (stage == kWriting || ok) {
      if (std::exchange(stage, kReading) == kReading) KeepResponse();
      buffer.Clear();
      stream->Read(&buffer, this);
    } else {
      stage = kFinishing;
      stream->Finish(&status, this);
    }
    return true;
  }

  void KeepResponse() {
    std::vector<grpc::Slice> slices;
    (void)buffer.Dump(&slices);  // It fails only for a message with no bytes.
    std::string& bytes = *result.add_messages();
    for (const grpc::Slice& slice : slices) bytes.append(slice.begin(), slice.end());
  }

  RequestId id = {};
  v1::RelayedCall request;
  v1::RelayedResult result;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  grpc::ByteBuffer buffer;
  grpc::Status status;
  enum : uint8_t { kWriting, kReading, kFinishing } stage = kWriting;
  int written = 0;
};

Relay::Relay(std::shared_ptr<grpc::Channel> channel, GrpcHandlers& handlers,
             SessionThreads& threads, Send send)
    : stub_(std::move(channel)),
      handlers_(handlers),
      threads_(threads),
      send_(std::move(send)),
      thread_([this] { Run(); }) {}

Relay::~Relay() {
  Cancel({0, 0}, {UINT64_MAX, UINT64_MAX});
  {
    MutexLock lock(&mutex_);
    while (!calls_.empty() || direct_calls_ > 0) ended_.Wait(&mutex_);
  }
  queue_.Shutdown();
  thread_.join();
}

void Relay::Start(uint64_t session, const v1::SessionMessage::Relay& message,
                  const Fd& descriptor) {
  const RequestId id = {session, message.hold_id()};
  if (const absl::Status status = Begin(id, message, descriptor); !status.ok()) {
    Answer(id, ResultOf(status));
  }
}

absl::Status Relay::Begin(const RequestId& id, const v1::SessionMessage::Relay& message,
                          const Fd& descriptor) {
  ASSIGN_OR_RETURN(v1::RelayedCall request, ReadCall(message, descriptor));
  MutexLock lock(&mutex_);
  if (calls_.contains(id)) return Invalid("hold_id ", id.number, " has been used before");
  if (TryDirectly(id, request)) return absl::OkStatus();
  auto call = std::make_unique<Call>();
  call->id = id;
  call->request = std::move(request);
  const std::string method = "/bufsrv.v1.BufferService/" + call->request.method();
  call->stream = stub_.PrepareCall(&call->context, method, &queue_);
  call->stream->StartCall(call.get());
  calls_.emplace(id, std::move(call));
  return absl::OkStatus();
}

bool Relay::TryDirectly(const RequestId& id, const v1::RelayedCall& request) {
  const GrpcHandlers::KernelCall handler = GrpcHandlers::FindKernelCall(request.method());
  if (handler == nullptr || request.messages_size() != 1 ||
      request.messages(0).size() > kMaxInlinePayload) {
    return false;
  }
  const bool posted = threads_.TryPost([this, id, handler, bytes = request.messages(0)] {
    absl::StatusOr<std::string> response = handler(handlers_, bytes);
    v1::RelayedResult result = ResultOf(response.status());
    if (response.ok()) result.add_messages(*std::move(response));
    Answer(id, result);
    MutexLock lock(&mutex_);
    --direct_calls_;
    ended_.SignalAll();
  });
  if (posted) ++direct_calls_;
  return posted;
}

void Relay::Cancel(const RequestId& first, const RequestId& last) {
  MutexLock lock(&mutex_);
  for (auto next = calls_.lower_bound(first); next != calls_.end() && next->first <= last; ++next) {
    next->second->context.TryCancel();
  }
}

void Relay::Answer(const RequestId& id, const v1::RelayedResult& result) const {
  v1::SessionMessage message;
  v1::SessionMessage::Reply& reply = *message.mutable_reply();
  reply.set_hold_id(id.number);
  std::string bytes = result.SerializeAsString();
  if (bytes.size() > kMaxInlinePayload) {
    absl::StatusOr<Fd> memfd = WritePayload(bytes);
    if (memfd.ok()) return send_(id.session, message, *std::move(memfd));
    bytes = ResultOf(memfd.status()).SerializeAsString();
  }
  reply.set_result(std::move(bytes));
  send_(id.session, message, Fd());
}

void Relay::Run() {
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) {
    Call& call = *static_cast<Call*>(tag);
    if (call.Advance(ok)) continue;
    call.result.set_error_code(call.status.error_code());
    call.result.set_error(call.status.error_message());
    Answer(call.id, call.result);
    MutexLock lock(&mutex_);
    calls_.erase(RequestId(call.id));
    ended_.SignalAll();
  }
}

}  // namespace bufsrv::server
