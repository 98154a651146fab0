#ifndef BUFSRV_SERVER_RPC_METRICS_H_
#define BUFSRV_SERVER_RPC_METRICS_H_

#include <memory>

#include "server/store/store.h"

namespace bufsrv::server {

// Serves Prometheus metrics at http://127.0.0.1:`port`/metrics, until the result is dropped.
absl::StatusOr<std::shared_ptr<void>> ServeMetrics(int port, Store& store);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_RPC_METRICS_H_
