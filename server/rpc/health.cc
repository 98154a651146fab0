#include "server/rpc/health.h"

#include "absl/time/clock.h"
#include "bufsrv/v1/bufsrv.grpc.pb.h"

namespace bufsrv::server {

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/, const Request* request,
                                  Response* response) {
  if (!request->service().empty() && request->service() != v1::BufferService::service_full_name()) {
    return {grpc::NOT_FOUND, "the daemon has no such service"};
  }
  response->set_status(Response::SERVING);
  return grpc::Status::OK;
}

grpc::Status HealthService::Watch(grpc::ServerContext* context, const Request* request,
                                  grpc::ServerWriter<Response>* writer) {
  Response response;
  if (!Check(context, request, &response).ok()) response.set_status(Response::SERVICE_UNKNOWN);
  writer->Write(response);
  while (!context->IsCancelled()) absl::SleepFor(absl::Milliseconds(250));
  return grpc::Status::CANCELLED;
}

}  // namespace bufsrv::server
