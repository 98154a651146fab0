// What every C++ test uses.
#ifndef BUFSRV_TESTS_CPP_SUPPORT_H_
#define BUFSRV_TESTS_CPP_SUPPORT_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace bufsrv::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

[[noreturn]] void Abandon(const absl::Status& status);

// The value of a call that the test cannot go on without.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) Abandon(result.status());
  return *std::move(result);
}

MATCHER_P2(Fails, code, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && std::string(status.message()).find(text) != std::string::npos;
}

// Without a GPU, marks the test skipped, or failed under BUFSRV_REQUIRE_GPU=1.
bool HaveGpu();

// Whether `condition` comes true within ten seconds.
bool Eventually(const std::function<bool()>& condition);

// How many rounds a property test runs: `usual` times $BUFSRV_TEST_EFFORT.
int Rounds(int usual);

}  // namespace bufsrv::test

#define ASSERT_OK(expression) ASSERT_EQ(::bufsrv::test::StatusOf(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(::bufsrv::test::StatusOf(expression), absl::OkStatus())

#endif  // BUFSRV_TESTS_CPP_SUPPORT_H_
