#include "common/util/fd.h"

#include <fcntl.h>

#include <utility>

#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

// A descriptor may hold a lock, which must not last as long as what it was replaced from.
TEST(FdTest, AnAssignmentClosesTheOldDescriptorAtOnce) {
  Fd kept(open("/dev/null", O_RDONLY | O_CLOEXEC));
  Fd fresh(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const int old_number = kept.get();
  const int new_number = fresh.get();
  kept = std::move(fresh);
  EXPECT_EQ(kept.get(), new_number);
  EXPECT_EQ(fcntl(old_number, F_GETFD), -1);
  EXPECT_EQ(fcntl(new_number, F_GETFD), FD_CLOEXEC);
}

}  // namespace
}  // namespace bufsrv::test
