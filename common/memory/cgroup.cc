#include "common/memory/cgroup.h"

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace bufsrv {
namespace {

// A container may have its own cgroup mounted at the top, under a path that is the host's. So a
// folder that is not there is no failure.
int64_t LowestFrom(const std::string& mount, absl::string_view path, absl::string_view file) {
  int64_t lowest = INT64_MAX;
  std::string folder = mount;
  for (const absl::string_view part : absl::StrSplit(path, '/')) {  // The first is empty.
    absl::StrAppend(&folder, part, "/");
    if (int64_t limit = 0; std::ifstream(absl::StrCat(folder, file)) >> limit) {
      lowest = std::min(lowest, limit);
    }
  }
  return lowest;
}

}  // namespace

int64_t CgroupMemoryLimit(const std::string& root) {
  std::string path_in_v1;
  std::string path_in_v2;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // A number, the controllers, and a path.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) path_in_v2 = fields[2];
    if (absl::c_linear_search(absl::StrSplit(fields[1], ','), "memory")) path_in_v1 = fields[2];
  }
  return std::min(LowestFrom(root + "/sys/fs/cgroup/memory", path_in_v1, "memory.limit_in_bytes"),
                  LowestFrom(root + "/sys/fs/cgroup", path_in_v2, "memory.max"));
}

}  // namespace bufsrv
