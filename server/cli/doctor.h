// `bufsrv doctor`.
#ifndef BUFSRV_SERVER_CLI_DOCTOR_H_
#define BUFSRV_SERVER_CLI_DOCTOR_H_

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Prints the result of each check, with a remedy for each failure, and fails if any check did. It
// changes nothing at the address: where no daemon answers, it tries a private one.
absl::Status RunDoctor(const Address& address, bool json);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_DOCTOR_H_
