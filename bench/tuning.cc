// Sweeps the planner's Tuning over a few kinds of layout, as a share of a plain copy's bandwidth.
//
//   tuning                every layout, with every setting
//   tuning random [SEED]  200 random permutations and crops with the defaults, the slowest first
//   tuning slow [SEED]    the same, and every setting for those that are slow
//   tuning NAME|SEED...   those layouts once with the defaults, for a profiler
#include <algorithm>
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

std::vector<Case> Cases() {
  using enum DType;
  const Dims images = {64, 1080, 1920, 3};
  const Dims planar = {0, 3, 1, 2};
  const Dims interleaved = {0, 2, 3, 1};
  return {
      {"f32-f16", kFloat32, kFloat16, {1 << 28}, {0}},
      {"bf16-fp8", kBFloat16, kFloat8E4M3Fn, {1 << 28}, {0}},
      {"u8-f32", kUint8, kFloat32, {1 << 28}, {0}},
      {"crop",
       kUint8,
       kUint8,
       images,
       {0, 1, 2, 3},
       {},
       {Range{}, Range{7, 1031}, Range{13, 1805}}},
      {"swap", kBFloat16, kBFloat16, {16, 4096, 32, 128}, {0, 2, 1, 3}},
      {"normalize", kUint8, kFloat16, images, {0, 1, 2, 3}, 3},
      {"transpose-f32", kFloat32, kFloat32, {16384, 16384}, {1, 0}},
      {"transpose-f32-odd", kFloat32, kFloat32, {10007, 20011}, {1, 0}},
      {"transpose-f16-odd", kFloat16, kFloat16, {8191, 16385}, {1, 0}},
      {"transpose-u8", kUint8, kUint8, {16384, 32768}, {1, 0}},
      {"transpose-u8-odd", kUint8, kUint8, {20011, 30011}, {1, 0}},
      {"transpose-f32-bf16", kFloat32, kBFloat16, {4096, 50257}, {1, 0}},
      {"nhwc-f16", kFloat16, kFloat16, {64, 64, 256, 256}, interleaved},
      {"planar-u8", kUint8, kUint8, images, planar},
      {"planar-f16", kUint8, kFloat16, images, planar, 1},
      {"planar-f16-odd", kUint8, kFloat16, {61, 1087, 1913, 3}, planar, 1},
      {"planar-f16-rgba", kUint8, kFloat16, {48, 1080, 1920, 4}, planar, 1},
      {"pixels-f32", kFloat32, kUint8, {32, 3, 1080, 1920}, interleaved, 3},
      {"pixels-f16", kFloat16, kUint8, {64, 3, 1080, 1920}, interleaved, 3},
      {"pixels-u8", kUint8, kUint8, {64, 3, 1080, 1920}, interleaved},
  };
}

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

absl::StatusOr<double> Percent(const Problem& problem, const Tuning& tuning, double copy) {
  const int64_t bytes = problem.elements() * (ItemSize(problem.from) + ItemSize(problem.to));
  ASSIGN_OR_RETURN(const double speed,
                   Bandwidth(bytes, [&] { return Enqueue({0, nullptr}, problem, tuning); }));
  return 100 * speed / copy;
}

absl::Status Sweep(const Problem& problem, double copy) {
  constexpr int64_t kNever = INT64_MAX;
  const bool tiled =
      std::holds_alternative<TileParams>(MakePlan(problem, {}, {.scatter_saving = kNever}).params);
  const auto measure = [&](const std::string& label, const Tuning& tuning) -> absl::Status {
    ASSIGN_OR_RETURN(const double percent, Percent(problem, tuning, copy));
    std::cout << absl::StrFormat(" %s=%.1f", label, percent);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(measure("default", {}));
  for (const int rank : {0, 1, 2, 3}) {
    if (std::holds_alternative<ScatterParams>(
            MakePlan(problem, {}, {.scatter_rank = rank}).params)) {
      RETURN_IF_ERROR(measure(absl::StrCat("scatter", rank), {.scatter_rank = rank}));
    }
  }
  // The rest are settings of the other kernels.
  const auto print = [&](const std::string& label, Tuning tuning) {
    tuning.scatter_saving = kNever;
    return measure(label, tuning);
  };
  RETURN_IF_ERROR(print("unscattered", {}));
  if (!tiled) {
    for (const int threads : {32, 64, 128, 256}) {
      RETURN_IF_ERROR(print(absl::StrCat(threads), {.row_threads = threads}));
    }
    return absl::OkStatus();
  }
  for (const int kib : {16, 24, 32, 48}) {
    for (const int each : {256, 512}) {
      RETURN_IF_ERROR(print(absl::StrCat(kib, "K/", each),
                            {.tile_traffic = kib << 10, .tile_thread_traffic = each}));
    }
  }
  for (const int bits : {2, 4}) {
    RETURN_IF_ERROR(print(absl::StrCat("lanes", bits), {.tile_lane_bits = bits}));
  }
  RETURN_IF_ERROR(print("ungrouped", {.tile_group = 1}));
  RETURN_IF_ERROR(print("within42K", {.tile_bytes = 42 << 10}));
  RETURN_IF_ERROR(print("align64", {.tile_store_alignment = 64}));
  return absl::OkStatus();
}

absl::Status Survey(std::byte* src, std::byte* dst, double copy, int first_seed, bool sweeps) {
  constexpr int kCases = 200;
  std::multimap<double, std::string> lines;
  double logs = 0;
  for (int seed = first_seed; seed < first_seed + kCases; ++seed) {
    const Case c = RandomCase(seed);
    ASSIGN_OR_RETURN(const Problem problem, MakeProblem(c, src, dst));
    ASSIGN_OR_RETURN(const double percent, Percent(problem, {}, copy));
    const std::string line = absl::StrCat(seed, " ", c.name, ": ", Describe(MakePlan(problem)));
    if (sweeps && percent < 82) {
      std::cout << line << "\n";
      RETURN_IF_ERROR(Sweep(problem, copy));
      std::cout << "\n";
    }
    lines.emplace(percent, line);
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

absl::Status Run(const Workbench& bench, const std::vector<std::string>& names) {
  const auto& [src, dst, copy] = bench;

  int seed = 0;
  if (!names.empty() && (names[0] == "random" || names[0] == "slow")) {
    if (names.size() > 1 && !absl::SimpleAtoi(names[1], &seed)) {
      return Invalid("not a seed: ", names[1]);
    }
    return Survey(src.data(), dst.data(), copy, seed, /*sweeps=*/names[0] == "slow");
  }
  for (const std::string& name : names) {
    if (!absl::SimpleAtoi(name, &seed)) continue;
    ASSIGN_OR_RETURN(const Problem problem, MakeProblem(RandomCase(seed), src.data(), dst.data()));
    RETURN_IF_ERROR(Enqueue({0, nullptr}, problem));
  }
  for (const Case& c : Cases()) {
    ASSIGN_OR_RETURN(const Problem problem, MakeProblem(c, src.data(), dst.data()));
    if (names.empty()) {
      std::cout << c.name << ":";
      RETURN_IF_ERROR(Sweep(problem, copy));
      std::cout << "\n";
    } else if (std::count(names.begin(), names.end(), c.name) > 0) {
      RETURN_IF_ERROR(Enqueue({0, nullptr}, problem));
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace bufsrv::kernels

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  return bufsrv::kernels::RunOnWorkbench(bufsrv::kernels::Run, argc, argv);
}
