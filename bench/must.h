// Unwraps results in a benchmark. A failure is printed, and ends the process.
#ifndef BUFSRV_BENCH_MUST_H_
#define BUFSRV_BENCH_MUST_H_

#include <cstdlib>
#include <iostream>
#include <utility>

#include "absl/status/statusor.h"

namespace bufsrv::bench {

inline void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << "\n";
  std::_Exit(1);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

}  // namespace bufsrv::bench

#endif  // BUFSRV_BENCH_MUST_H_
