// The gRPC handlers. They only translate: the rules are the store's.
#ifndef BUFSRV_SERVER_RPC_GRPC_HANDLERS_H_
#define BUFSRV_SERVER_RPC_GRPC_HANDLERS_H_

#include <array>
#include <atomic>
#include <functional>

#include "bufsrv/v1/bufsrv.grpc.pb.h"
#include "server/store/store.h"

namespace bufsrv::server {

// Get, Hold and Allocate can wait for ever, so they take no thread meanwhile: see GetCalls and
// AllocateCalls.
using AsyncGets = v1::BufferService::WithAsyncMethod_Get<
    v1::BufferService::WithAsyncMethod_Hold<v1::BufferService::Service>>;

class GrpcHandlers final : public v1::BufferService::WithAsyncMethod_Allocate<AsyncGets> {
 public:
  // `catch_up` applies every release that has been sent so far. Releases travel on another socket,
  // and a client expects its next request to see them.
  GrpcHandlers(Store& store, std::function<void()> catch_up, std::function<void()> stop)
      : store_(store), catch_up_(std::move(catch_up)), stop_(std::move(stop)) {}

  // How many requests have ended with each code, Get, Hold and short cuts aside.
  using Outcomes = std::array<std::atomic<uint64_t>, 17>;
  const Outcomes& outcomes() const { return outcomes_; }

  // What comes before a request's work, and what counts its outcome afterwards.
  void CatchUp() const { catch_up_(); }
  grpc::Status Conclude(const absl::Status& status);

  // Returns the handler of Convert, Stack, Copy or Resize, or null for any other method. It needs
  // no gRPC: it takes a serialized request, and returns the serialized response.
  using KernelCall = absl::StatusOr<std::string> (*)(GrpcHandlers&, const std::string&);
  static KernelCall FindKernelCall(const std::string& method);

 private:
  using Context = grpc::ServerContext;

  // `kMethod` must not use its context.
  template <typename Request, typename Response, auto kMethod>
  static absl::StatusOr<std::string> CallSerialized(GrpcHandlers& handlers,
                                                    const std::string& bytes);

  grpc::Status MakeBundle(Context* context, grpc::ServerReader<v1::MakeBundleRequest>* reader,
                          v1::MakeBundleResponse* response) override;
  grpc::Status GetContents(Context* context, const v1::Source* request,
                           grpc::ServerWriter<v1::Contents>* writer) override;
  grpc::Status Claim(Context* context, const v1::ClaimRequest* request,
                     v1::ClaimResponse* response) override;
  grpc::Status Publish(Context* context, const v1::PublishRequest* request,
                       v1::PublishResponse* response) override;
  grpc::Status Delete(Context* context, const v1::DeleteRequest* request,
                      v1::DeleteResponse* response) override;
  grpc::Status Evict(Context* context, const v1::EvictRequest* request,
                     v1::EvictResponse* response) override;
  grpc::Status List(Context* context, const v1::ListRequest* request,
                    grpc::ServerWriter<v1::ListResponse>* writer) override;
  grpc::Status Stat(Context* context, const v1::StatRequest* request,
                    v1::ListResponse::Entry* response) override;
  grpc::Status Stats(Context* context, const v1::StatsRequest* request,
                     v1::StatsResponse* response) override;
  grpc::Status Share(Context* context, const v1::ShareRequest* request,
                     v1::ShareResponse* response) override;
  grpc::Status Open(Context* context, const v1::OpenRequest* request,
                    v1::Buffer* response) override;
  grpc::Status Convert(Context* context, const v1::ConvertRequest* request,
                       v1::Buffer* response) override;
  grpc::Status Stack(Context* context, const v1::ConvertRequest* request,
                     v1::Buffer* response) override;
  grpc::Status Copy(Context* context, const v1::CopyRequest* request,
                    v1::CopyResponse* response) override;
  grpc::Status Resize(Context* context, const v1::ResizeRequest* request,
                      v1::Buffer* response) override;
  grpc::Status Read(Context* context, const v1::ReadRequest* request,
                    grpc::ServerWriter<v1::ReadResponse>* writer) override;
  grpc::Status Write(Context* context, grpc::ServerReader<v1::WriteRequest>* reader,
                     v1::PublishResponse* response) override;
  grpc::Status OpenWriter(Context* context, const v1::OpenWriterRequest* request,
                          v1::Endpoint* response) override;
  grpc::Status Survey(Context* context, const v1::Holder* request,
                      v1::SurveyResponse* response) override;
  grpc::Status ReplaceSlot(Context* context, const v1::ReplaceSlotRequest* request,
                           v1::ReplaceSlotResponse* response) override;
  grpc::Status ListChannels(Context* context, const v1::ListRequest* request,
                            grpc::ServerWriter<v1::Channel>* writer) override;
  grpc::Status Stop(Context* context, const v1::StopRequest* request,
                    v1::StopResponse* response) override;

  // Runs a handler after the releases that have been sent, and counts its outcome.
  grpc::Status Handle(absl::FunctionRef<absl::Status()> handler);

  Store& store_;
  const std::function<void()> catch_up_;
  const std::function<void()> stop_;
  Outcomes outcomes_ = {};
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_GRPC_HANDLERS_H_
