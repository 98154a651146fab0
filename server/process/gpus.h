#ifndef BUFSRV_SERVER_PROCESS_GPUS_H_
#define BUFSRV_SERVER_PROCESS_GPUS_H_

#include "absl/status/status.h"
#include "server/process/options.h"

namespace bufsrv::server {

// Checks the flags that name GPUs, and sets `options.store.gpus`. Call it in the serving process,
// since the keeper must not start the driver; and before any thread starts.
absl::Status ChooseGpus(DaemonOptions& options);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_PROCESS_GPUS_H_
