#ifndef BUFSRV_SERVER_RPC_HEALTH_H_
#define BUFSRV_SERVER_RPC_HEALTH_H_

#include "grpc/health/v1/health.grpc.pb.h"

namespace bufsrv::server {

// Implements grpc.health.v1, and always reports the daemon as SERVING. gRPC's own health service
// would say the same, but it starts a thread for every two cores, and each wakes twice a second.
class HealthService final : public grpc::health::v1::Health::Service {
 private:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;
  grpc::Status Watch(grpc::ServerContext* context, const Request* request,
                     grpc::ServerWriter<Response>* writer) override;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_HEALTH_H_
