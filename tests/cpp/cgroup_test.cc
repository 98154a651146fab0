#include "common/memory/cgroup.h"

#include <filesystem>
#include <fstream>
#include <map>

#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

// `limits` are by their paths under /sys/fs/cgroup.
int64_t LimitWith(const std::string& groups, const std::map<std::string, std::string>& limits) {
  std::string root = testing::TempDir() + "bufsrv-cgroup-XXXXXX";
  EXPECT_NE(mkdtemp(root.data()), nullptr);
  const auto write = [&](const std::filesystem::path& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  };
  write("proc/self/cgroup", groups);
  for (const auto& [path, limit] : limits) write("sys/fs/cgroup/" + path, limit);
  const int64_t found = CgroupMemoryLimit(root);
  std::filesystem::remove_all(root);
  return found;
}

TEST(CgroupTest, AServiceHasItsOwnLimit) {
  EXPECT_EQ(LimitWith("0::/system.slice/a:b.service", {{"system.slice/memory.max", "max"},
                                                       {"system.slice/a:b.service/memory.max", "5"},
                                                       {"system.slice/other/memory.max", "1"}}),
            5);
}

TEST(CgroupTest, ATaskHasItsJobsLimit) {
  EXPECT_EQ(LimitWith("0::/job/step/task", {{"job/memory.max", "7"},
                                            {"job/step/memory.max", "9"},
                                            {"job/step/task/memory.max", "max"}}),
            7);
}

TEST(CgroupTest, VersionOneFollowsTheMemoryController) {
  EXPECT_EQ(LimitWith("5:cpu,cpuacct:/other\n4:hugetlb,memory:/job\n0::/",
                      {{"memory/memory.limit_in_bytes", "9223372036854771712"},
                       {"memory/job/memory.limit_in_bytes", "3"},
                       {"memory/other/memory.limit_in_bytes", "1"}}),
            3);
}

TEST(CgroupTest, AContainerHasItsLimitAtTheTop) {
  EXPECT_EQ(LimitWith("0::/", {{"memory.max", "4"}}), 4);
  EXPECT_EQ(LimitWith("4:memory:/docker/abc", {{"memory/memory.limit_in_bytes", "6"}}), 6);
}

TEST(CgroupTest, WithoutCgroupsThereIsNoLimit) { EXPECT_EQ(LimitWith("", {}), INT64_MAX); }

}  // namespace
}  // namespace bufsrv::test
