// Fits the planner's CostFactors to timings. fit_costs.cc takes the timings on a GPU.
#ifndef BUFSRV_BENCH_COST_FIT_H_
#define BUFSRV_BENCH_COST_FIT_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/gpu/plan.h"

namespace bufsrv::kernels {

// Returns the bandwidth of the plan that `tuning` gives `problem`, as a share of a plain copy's.
using Timer =
    absl::FunctionRef<absl::StatusOr<double>(const Problem& problem, const Tuning& tuning)>;

struct FitOptions {
  // Each has Workbench::kBytes. Only the Timer touches them.
  std::byte* src;
  std::byte* dst;
  // Two thirds of each limit go to the layouts to fit on, and the rest to the layouts to judge on.
  absl::Duration time = absl::InfiniteDuration();
  int layouts = 3000;
};

// How well one table of factors does on layouts that the fit has not seen.
struct Score {
  double error;        // of the estimates: the root mean square of log(estimate / time)
  double of_copy;      // the chosen plans' bandwidth over a plain copy's: the geometric mean
  double of_quickest;  // the same over the quickest candidate's
  double worst;        // the lowest such share of the quickest candidate's
};

struct CostFit {
  CostFactors factors;
  Score present;
  Score fitted;
  std::string report;  // both tables and their scores, to print
};

// Times the candidate plans of seeded layouts, and fits the factors by least squares. A factor on
// which the timings say little stays near its present value.
absl::StatusOr<CostFit> FitCosts(const FitOptions& options, Timer timer);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_BENCH_COST_FIT_H_
