// Counts this process's regions, to keep it below the kernel's limit on mappings.
#include <algorithm>
#include <atomic>
#include <fstream>
#include <limits>

#include "absl/strings/str_cat.h"
#include "common/memory/memory.h"

namespace bufsrv {
namespace {

// Left for threads' stacks, malloc and libraries.
constexpr int64_t kSpareMappings = 2048;

constinit std::atomic<int64_t> live_regions = 0;
// Reading /proc/self/maps takes up to tens of milliseconds, so it is read only when `live_regions`
// reaches this number.
constinit std::atomic<int64_t> regions_at_next_count = 64;

}  // namespace

Region::Region() { ++live_regions; }
Region::~Region() { --live_regions; }

absl::Status CheckRoomForMapping() {
  const int64_t regions = live_regions;
  if (regions < regions_at_next_count) return absl::OkStatus();
  int64_t limit = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  int64_t mappings = 0;
  for (std::ifstream maps("/proc/self/maps");
       maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n').good();) {
    ++mappings;
  }
  if (limit == 0 || mappings == 0) return absl::OkStatus();  // There is no /proc, or no descriptor.
  const int64_t room = limit - kSpareMappings - mappings;
  // A region may take several mappings, and the rest of the program makes its own meanwhile.
  regions_at_next_count = regions + std::clamp<int64_t>(room / 4, 0, 4096);
  if (room >= 4) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "pid ", getpid(), " has ", mappings, " memory mappings, close to vm.max_map_count (", limit,
      "); release buffers, put small arrays in one bundle, or raise that sysctl"));
}

}  // namespace bufsrv
