#ifndef BUFSRV_SERVER_CLI_FINDING_H_
#define BUFSRV_SERVER_CLI_FINDING_H_

#include <cstdint>
#include <string>
#include <vector>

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

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_FINDING_H_
