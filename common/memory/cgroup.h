#ifndef BUFSRV_COMMON_MEMORY_CGROUP_H_
#define BUFSRV_COMMON_MEMORY_CGROUP_H_

#include <cstdint>
#include <string>

namespace bufsrv {

// Returns the lowest memory limit of this process's cgroup and of those above it, in cgroup v1 or
// v2; INT64_MAX if there is none. Tests give another `root` for /proc and /sys.
int64_t CgroupMemoryLimit(const std::string& root = "");

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_MEMORY_CGROUP_H_
