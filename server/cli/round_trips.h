#ifndef BUFSRV_SERVER_CLI_ROUND_TRIPS_H_
#define BUFSRV_SERVER_CLI_ROUND_TRIPS_H_

#include <string>
#include <vector>

#include "common/wire/address.h"
#include "common/wire/messages.h"

namespace bufsrv::server {

// One line of what `bufsrv doctor` reports.
struct Finding {
  enum Verdict : uint8_t { kOk, kNote, kFailed };

  std::string check;
  Verdict verdict;
  std::string detail;
  std::string remedy = {};
};
using Findings = std::vector<Finding>;

// Sends a pattern through each device that the daemon serves, and from each GPU to each other one.
// It also reports each GPU of this process's that the daemon does not serve.
void CheckRoundTrips(const Address& address, const v1::StatsResponse& stats, Findings& findings);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_ROUND_TRIPS_H_
