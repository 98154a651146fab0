#include "common/util/process_id.h"

#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace bufsrv {

std::optional<ProcessStat> ReadProcessStat(int pid) {
  std::string facts;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/stat")), facts, '\0');
  // The fields after the command's name, which may have any character.
  const std::vector<std::string> fields =
      absl::StrSplit(facts.substr(facts.rfind(')') + 1), ' ', absl::SkipEmpty());
  constexpr size_t kState = 0;
  constexpr size_t kParent = 1;
  constexpr size_t kStartTime = 19;
  ProcessStat stat;
  if (fields.size() <= kStartTime || !absl::SimpleAtoi(fields[kParent], &stat.parent) ||
      !absl::SimpleAtoi(fields[kStartTime], &stat.start_time)) {
    return std::nullopt;
  }
  stat.state = fields[kState].front();
  return stat;
}

std::optional<uint64_t> ProcessId::StartTime(int pid) {
  const std::optional<ProcessStat> stat = ReadProcessStat(pid);
  if (!stat || stat->state == 'Z') return std::nullopt;
  return stat->start_time;
}

}  // namespace bufsrv
