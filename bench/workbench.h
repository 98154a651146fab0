// What the programs that tune kernels share: memory to work on, and a clock.
#ifndef BUFSRV_BENCH_WORKBENCH_H_
#define BUFSRV_BENCH_WORKBENCH_H_

#include <algorithm>
#include <iostream>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/util/status.h"
#include "kernels/gpu/run.h"

namespace bufsrv::kernels {

// Bytes a second: the median of several runs.
template <typename Run>
absl::StatusOr<double> Bandwidth(int64_t bytes, Run run,
                                 absl::Duration rest = absl::Milliseconds(30)) {
  // Without a rest, the power limit lowers the clock, and later settings look worse than they are.
  absl::SleepFor(rest);
  std::vector<cudaEvent_t> events(10);
  for (cudaEvent_t& event : events) {
    cudaEventCreate(&event);
    RETURN_IF_ERROR(run());
    cudaEventRecord(event);
  }
  RETURN_IF_ERROR(gpu::Check(cudaDeviceSynchronize(), "running"));
  std::vector<float> millis(events.size() - 1);
  for (size_t i = 0; i < millis.size(); ++i) {
    cudaEventElapsedTime(&millis[i], events[i], events[i + 1]);
  }
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  std::sort(millis.begin(), millis.end());
  return 1e3 * static_cast<double>(bytes) / millis[millis.size() / 2];
}

struct Workbench {
  static constexpr int64_t kBytes = int64_t{1} << 30;

  // The first GPU's context must be current. Prints the copy's speed.
  static absl::StatusOr<Workbench> Make() {
    ASSIGN_OR_RETURN(Scratch src, AllocateScratch({0, nullptr}, kBytes));
    ASSIGN_OR_RETURN(Scratch dst, AllocateScratch({0, nullptr}, kBytes));
    std::vector<uint64_t> noise(kBytes / 8);
    std::generate(noise.begin(), noise.end(), std::mt19937_64(noise.size()));
    RETURN_IF_ERROR(
        gpu::Check(cudaMemcpy(src.get(), noise.data(), kBytes, cudaMemcpyDefault), "filling"));
    ASSIGN_OR_RETURN(const double copy, Bandwidth(2 * kBytes, [&] {
                       return gpu::Check(
                           cudaMemcpyAsync(dst.get(), src.get(), kBytes, cudaMemcpyDefault),
                           "copying");
                     }));
    std::cout << absl::StrFormat("copy: %.0f GB/s\n", copy / 1e9);
    return Workbench{std::move(src), std::move(dst), copy};
  }

  Scratch src;  // of random bytes
  Scratch dst;
  double copy;  // the bytes that a plain copy reads and writes in a second
};

// Calls run(workbench, arguments) on the first GPU, and returns the program's exit status.
template <typename Run>
int RunOnWorkbench(Run run, int argc, char** argv) {
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const gpu::Scope scope, gpu::Scope::Enter(0));
    ASSIGN_OR_RETURN(const Workbench bench, Workbench::Make());
    RETURN_IF_ERROR(run(bench, {argv + 1, argv + argc}));
    return gpu::Check(cudaDeviceSynchronize(), "running");
  }();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}

}  // namespace bufsrv::kernels

#endif  // BUFSRV_BENCH_WORKBENCH_H_
