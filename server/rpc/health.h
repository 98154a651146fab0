#ifndef BUFSRV_SERVER_RPC_HEALTH_H_
#define BUFSRV_SERVER_RPC_HEALTH_H_

#include "grpc/health/v1/health.grpc.pb.h"

namespace bufsrv::server {

// The daemon is healthy for as long as it answers. gRPC's own health service would say the same,
// but it starts a thread for every two cores, and each wakes twice a second.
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
