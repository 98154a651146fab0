#include "server/rpc/health.h"

namespace bufsrv::server {

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/, const Request* request,
                                  Response* response) {
  if (!request->service().empty() && request->service() != "bufsrv.v1.BufferService") {
    return {grpc::NOT_FOUND, "the daemon has no such service"};
  }
  response->set_status(Response::SERVING);
  return grpc::Status::OK;
}

grpc::ServerWriteReactor<HealthService::Response>* HealthService::Watch(
    grpc::CallbackServerContext* /*context*/, const Request* request) {
  // Sends one response, and stays open until it is cancelled.
  struct Watcher final : grpc::ServerWriteReactor<Response> {
    void OnCancel() override { Finish(grpc::Status::CANCELLED); }
    void OnDone() override { delete this; }

    Response response;
  };
  auto* const watcher = new Watcher;
  if (!Check(nullptr, request, &watcher->response).ok())
    watcher->response.set_status(Response::SERVICE_UNKNOWN);
  watcher->StartWrite(&watcher->response);
  return watcher;
}

}  // namespace bufsrv::server
