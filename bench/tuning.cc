// Times the planner's choices, as a share of a plain copy's bandwidth.
//
//   tuning random [SEED]  200 random permutations and crops, the slowest first
#include <cmath>
#include <iostream>
#include <map>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "bench/layouts.h"
#include "bench/workbench.h"

namespace bufsrv::kernels {
namespace {

std::string Describe(const Plan& plan) {
  if (const auto* scatter = std::get_if<ScatterParams>(&plan.params)) {
    return absl::StrFormat("scatter, %d lines of %d, margin %d, %d threads, %d KiB", scatter->lines,
                           scatter->line_length, scatter->along.margin(), plan.launch.threads,
                           plan.launch.shared_bytes >> 10);
  }
  const auto* tiles = std::get_if<TileParams>(&plan.params);
  if (tiles == nullptr) return std::holds_alternative<RowParams>(plan.params) ? "rows" : "elements";
  return absl::StrFormat("%dx%d of %dx%d, %d channels, lead %d, %d threads, %d KiB",
                         tiles->tile_runs, tiles->tile_length, tiles->runs, tiles->length,
                         tiles->channels.divisor(), tiles->lead, plan.launch.threads,
                         plan.launch.shared_bytes >> 10);
}

absl::Status Run(const Workbench& bench, const std::vector<std::string>& arguments) {
  int first_seed = 0;
  if (arguments.empty() || arguments[0] != "random") return Invalid("usage: tuning random [SEED]");
  if (arguments.size() > 1 && !absl::SimpleAtoi(arguments[1], &first_seed)) {
    return Invalid("not a seed: ", arguments[1]);
  }
  constexpr int kCases = 200;
  std::multimap<double, std::string> lines;
  double logs = 0;
  for (int seed = first_seed; seed < first_seed + kCases; ++seed) {
    const Case c = RandomCase(seed);
    ASSIGN_OR_RETURN(const Problem problem, MakeProblem(c, bench.src.get(), bench.dst.get()));
    const int64_t bytes = problem.elements() * (ItemSize(problem.from) + ItemSize(problem.to));
    ASSIGN_OR_RETURN(const double speed,
                     Bandwidth(bytes, [&] { return Enqueue({0, nullptr}, problem); }));
    const double percent = 100 * speed / bench.copy;
    lines.emplace(percent, absl::StrCat(seed, " ", c.name, ": ", Describe(MakePlan(problem))));
    logs += std::log(percent);
  }
  for (const auto& [percent, line] : lines) {
    std::cout << absl::StrFormat("%3.0f%% %s\n", percent, line);
  }
  std::cout << absl::StrFormat(
      "%d layouts: geometric mean %.0f%%, median %.0f%%, %d under 80%%, %d under 70%%\n", kCases,
      std::exp(logs / kCases), std::next(lines.begin(), kCases / 2)->first,
      std::distance(lines.begin(), lines.lower_bound(80)),
      std::distance(lines.begin(), lines.lower_bound(70)));
  return absl::OkStatus();
}

}  // namespace
}  // namespace bufsrv::kernels

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  return bufsrv::kernels::RunOnWorkbench(bufsrv::kernels::Run, argc, argv);
}
