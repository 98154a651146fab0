#ifndef BUFSRV_SERVER_RPC_HEALTH_H_
#define BUFSRV_SERVER_RPC_HEALTH_H_

#include "grpc/health/v1/health.grpc.pb.h"

namespace bufsrv::server {

// Implements grpc.health.v1, and always reports the daemon as SERVING. gRPC's own health service
// would say the same, but reflection cannot describe it.
class HealthService final
    : public grpc::health::v1::Health::WithCallbackMethod_Watch<grpc::health::v1::Health::Service> {
 private:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;
  grpc::ServerWriteReactor<Response>* Watch(grpc::CallbackServerContext* context,
                                            const Request* request) override;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_HEALTH_H_
