// `bufsrv doctor`.
#ifndef BUFSRV_SERVER_CLI_DOCTOR_H_
#define BUFSRV_SERVER_CLI_DOCTOR_H_

#include "absl/status/status.h"
#include "common/wire/address.h"

namespace bufsrv::server {

// Prints each check with its remedy, and fails if one did. It changes nothing at the address: where
// no daemon answers, it tries a private one.
absl::Status RunDoctor(const Address& address, bool json);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_DOCTOR_H_
