// `bufsrv top`.
#ifndef BUFSRV_SERVER_CLI_TOP_H_
#define BUFSRV_SERVER_CLI_TOP_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/wire/address.h"

namespace bufsrv::server {

struct TopOptions {
  absl::Duration interval = absl::Seconds(1);
  int64_t count = 0;  // how many views to print; 0 is no end on a terminal, and otherwise one
};

// With `json`, each view is one line.
absl::Status RunTop(const Address& address, const TopOptions& options, bool json);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_TOP_H_
