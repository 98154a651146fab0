// Fits the CostFactors of kernels/gpu/cost_model.h to the first GPU. Prints them beside the present
// ones, with how close each table's choices come to the quickest plan.
//
//   fit_costs [SECONDS]   how long to measure; the default is 45
#include <iostream>

#include "absl/strings/numbers.h"
#include "bench/cost_fit.h"
#include "bench/workbench.h"
#include "kernels/gpu/launch.h"

namespace bufsrv::kernels {
namespace {

absl::Status Run(const Workbench& bench, const std::vector<std::string>& arguments) {
  int seconds = 45;
  if (!arguments.empty() && !absl::SimpleAtoi(arguments[0], &seconds)) {
    return Invalid("not a number of seconds: ", arguments[0]);
  }
  const auto time = [&](const Problem& problem, const Tuning& tuning) -> absl::StatusOr<double> {
    // Planned once, since ranking every tiling can take longer than the kernel. The layouts have no
    // scales, so the plan has no table to upload.
    const Plan plan = MakePlan(problem, {}, tuning);
    const auto start = [&](const auto& params) { return Start(params, plan.launch, nullptr); };
    const auto run = [&] {
      return gpu::Check(std::visit(start, plan.params), "starting a kernel");
    };
    const int64_t bytes = problem.elements() * (ItemSize(problem.from) + ItemSize(problem.to));
    ASSIGN_OR_RETURN(const double speed, Bandwidth(bytes, run, absl::Milliseconds(10)));
    return speed / bench.copy;
  };
  ASSIGN_OR_RETURN(const CostFit fit,
                   FitCosts({bench.src.get(), bench.dst.get(), absl::Seconds(seconds)}, time));
  std::cout << fit.report;
  return absl::OkStatus();
}

}  // namespace
}  // namespace bufsrv::kernels

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  return bufsrv::kernels::RunOnWorkbench(bufsrv::kernels::Run, argc, argv);
}
