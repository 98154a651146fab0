#include "common/util/process_id.h"

#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace bufsrv {

std::optional<uint64_t> ProcessId::StartTime(int pid) {
  std::string facts;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/stat")), facts, '\0');
  // The fields after the command's name, which may have any character. See proc_pid_stat(5).
  const std::vector<std::string> fields =
      absl::StrSplit(facts.substr(facts.rfind(')') + 1), ' ', absl::SkipEmpty());
  constexpr size_t kState = 0;
  constexpr size_t kStartTime = 19;
  uint64_t started = 0;
  if (fields.size() <= kStartTime || fields[kState] == "Z" ||
      !absl::SimpleAtoi(fields[kStartTime], &started)) {
    return std::nullopt;
  }
  return started;
}

}  // namespace bufsrv
