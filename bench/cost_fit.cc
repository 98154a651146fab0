#include "bench/cost_fit.h"

#include <array>
#include <cmath>
#include <map>
#include <tuple>

#include "bench/layouts.h"
#include "common/util/clock.h"

namespace bufsrv::kernels {
namespace {

struct Factor {
  const char* name;
  double CostFactors::* member;
};

// clang-format off
#define F(name) {#name, &CostFactors::name}
constexpr Factor kFactors[] = {
    F(tile_read), F(tile_unaligned_line), F(tile_write), F(tile_unaligned_write),
    F(tile_wide_write), F(tile_run), F(tile_shared_sector_run), F(tile_small_l1), F(tile_element),
    F(tile_cast), F(tile_cast_64), F(tile_conflict), F(tile_many_channels), F(tile_unaligned_byte),
    F(tile_latency), F(tile_padded_ends), F(tile_unpadded_ends), F(scatter_read), F(scatter_fetch),
    F(scatter_line), F(scatter_unaligned_line), F(scatter_write), F(scatter_run),
    F(scatter_unaligned_run), F(scatter_partial_sector), F(scatter_small_l1), F(scatter_tile_size),
    F(scatter_element), F(scatter_straddle), F(scatter_single_store), F(scatter_conflict),
    F(scatter_short_line), F(scatter_latency), F(scatter_store), F(scatter_cast),
    F(scatter_cast_64),
};
#undef F
// clang-format on
constexpr size_t kCount = std::size(kFactors);
static_assert(sizeof(CostFactors) == kCount * sizeof(double), "kFactors must list every factor");

using Column = std::array<double, kCount>;
using Terms = std::array<Cost, kCount>;  // a plan's cost with each factor at 1, and the rest at 0

// One timed plan of the tile or the scatter kernel.
struct Sample {
  Cost Estimate(const CostFactors& factors) const {
    Cost sum = {0, 0};
    for (size_t i = 0; i < kCount; ++i) {
      sum.memory += terms[i].memory * factors.*kFactors[i].member;
      sum.instructions += terms[i].instructions * factors.*kFactors[i].member;
    }
    return sum;
  }
  double Error(const Cost& estimate) const { return std::log(estimate.Total() / cost); }

  Terms terms;
  double cost;  // as measured
};

Terms TermsOf(const std::function<Cost(const CostFactors&)>& estimate) {
  Terms terms;
  for (size_t i = 0; i < kCount; ++i) {
    CostFactors unit;
    for (size_t j = 0; j < kCount; ++j) unit.*kFactors[j].member = i == j ? 1 : 0;
    terms[i] = estimate(unit);
  }
  return terms;
}

// Times the plans that `choices` give one layout, and the other candidates, each plan once. Adds to
// `samples`. Returns the Timer's result for each choice, and last for the quickest plan of all.
absl::StatusOr<std::vector<double>> TimeLayout(const Problem& problem, std::vector<Tuning> choices,
                                               Timer timer, std::vector<Sample>& samples) {
  const size_t count = choices.size();
  choices.push_back({.scatter_saving = INT64_MAX});
  for (const int rank : {0, 1, 2, 4, 8, 16}) choices.push_back({.scatter_rank = rank});

  std::map<std::tuple<size_t, uint32_t, uint32_t, uint32_t, double>, double> timed;
  std::vector<double> shares;
  for (const Tuning& tuning : choices) {
    std::optional<Sample> sample;
    Tuning observed = tuning;
    observed.on_estimate = [&](const auto& estimate) { sample = {TermsOf(estimate), 0}; };
    Plan plan = MakePlan(problem, {}, observed);
    const auto [known, is_new] =
        timed.try_emplace({plan.params.index(), plan.launch.blocks, plan.launch.threads,
                           plan.launch.shared_bytes, sample ? sample->Estimate({}).Total() : 0});
    if (is_new) {
      ASSIGN_OR_RETURN(known->second, timer(problem, tuning));
    }
    if (is_new && sample) {
      sample->cost = (plan.common().cast.from_size + plan.common().cast.to_size) / known->second;
      samples.push_back(*sample);
    }
    shares.push_back(known->second);
  }
  shares[count] = std::ranges::max(shares);
  shares.resize(count + 1);
  return shares;
}

struct Survey {
  std::vector<Sample> samples;
  std::vector<std::vector<double>> layouts;  // what TimeLayout() returned
};

// Times at least one layout, and then more until `share` of either limit is spent.
absl::StatusOr<Survey> TimeLayouts(const FitOptions& options, double share, int first_seed,
                                   const std::vector<Tuning>& choices, Timer timer) {
  const absl::Time deadline = MonotonicNow() + options.time * share;
  Survey survey;
  int count = 0;
  do {
    ASSIGN_OR_RETURN(const Problem problem,
                     MakeProblem(RandomCase(first_seed + count), options.src, options.dst));
    ASSIGN_OR_RETURN(survey.layouts.emplace_back(),
                     TimeLayout(problem, choices, timer, survey.samples));
  } while (++count < options.layouts * share && MonotonicNow() < deadline);
  return survey;
}

// Solves a * x = b by Gauss-Jordan elimination. `a` is positive definite, so it needs no pivoting.
Column Solve(std::array<Column, kCount> a, Column b) {
  for (size_t pivot = 0; pivot < kCount; ++pivot) {
    for (size_t row = 0; row < kCount; ++row) {
      if (row == pivot) continue;
      const double times = a[row][pivot] / a[pivot][pivot];
      for (size_t column = 0; column < kCount; ++column) a[row][column] -= times * a[pivot][column];
      b[row] -= times * b[pivot];
    }
  }
  for (size_t i = 0; i < kCount; ++i) b[i] /= a[i][i];
  return b;
}

// Minimizes the squared Error()s by damped Gauss-Newton steps. The unknowns are the factors'
// logarithms, so every factor stays positive, which the planner's pruning needs.
CostFactors LeastSquares(const std::vector<Sample>& samples) {
  constexpr int kSteps = 60;
  constexpr double kPrior = 0.005;  // changing a factor e-fold weighs as one sample 7% off
  constexpr double kDamping = 0.02;
  constexpr double kLongestStep = 0.3;
  constexpr double kDelta = 1e-6;  // for derivatives
  const CostFactors present;
  CostFactors factors;
  for (int step = 0; step < kSteps; ++step) {
    std::array<Column, kCount> normal = {};
    Column gradient;
    for (size_t i = 0; i < kCount; ++i) {
      normal[i][i] = kPrior + kDamping;
      gradient[i] = kPrior * std::log(factors.*kFactors[i].member / present.*kFactors[i].member);
    }
    for (const Sample& sample : samples) {
      const Cost cost = sample.Estimate(factors);
      const double error = sample.Error(cost);
      Column slope;
      for (size_t i = 0; i < kCount; ++i) {
        const double more = kDelta * factors.*kFactors[i].member;
        const Cost moved = {cost.memory + more * sample.terms[i].memory,
                            cost.instructions + more * sample.terms[i].instructions};
        slope[i] = (sample.Error(moved) - error) / kDelta;
      }
      for (size_t i = 0; i < kCount; ++i) {
        gradient[i] += slope[i] * error;
        for (size_t j = 0; j < kCount; ++j) normal[i][j] += slope[i] * slope[j];
      }
    }
    const Column change = Solve(normal, gradient);
    double longest = kLongestStep;
    for (const double each : change) longest = std::max(longest, std::abs(each));
    for (size_t i = 0; i < kCount; ++i) {
      factors.*kFactors[i].member *= std::exp(-change[i] * kLongestStep / longest);
    }
  }
  return factors;
}

Score Judge(const Survey& survey, size_t choice, const CostFactors& factors) {
  Score score = {.error = 0, .of_copy = 1, .of_quickest = 1, .worst = 1};
  for (const Sample& sample : survey.samples) {
    score.error += std::pow(sample.Error(sample.Estimate(factors)), 2) / survey.samples.size();
  }
  score.error = std::sqrt(score.error);
  const double root = 1.0 / survey.layouts.size();
  for (const std::vector<double>& shares : survey.layouts) {
    score.of_copy *= std::pow(shares[choice], root);
    score.of_quickest *= std::pow(shares[choice] / shares.back(), root);
    score.worst = std::min(score.worst, shares[choice] / shares.back());
  }
  return score;
}

}  // namespace

absl::StatusOr<CostFit> FitCosts(const FitOptions& options, Timer timer) {
  constexpr int kFittingSeed = 15000;
  constexpr int kJudgingSeed = 23000;
  ASSIGN_OR_RETURN(const Survey seen, TimeLayouts(options, 2.0 / 3, kFittingSeed, {}, timer));
  const CostFactors factors = LeastSquares(seen.samples);
  const std::vector<Tuning> choices = {{}, {.factors = factors}, {.scatter_saving = INT64_MAX}};
  ASSIGN_OR_RETURN(const Survey unseen,
                   TimeLayouts(options, 1.0 / 3, kJudgingSeed, choices, timer));
  CostFit fit = {factors, Judge(unseen, 0, {}), Judge(unseen, 1, factors), ""};
  const Score simple = Judge(unseen, 2, {});

  absl::StrAppendFormat(&fit.report, "Fitted to %d plans of %d layouts.\n%-26s %10s %10s %10s\n",
                        seen.samples.size(), seen.layouts.size(), "", "present", "fitted", "plans");
  for (size_t i = 0; i < kCount; ++i) {
    const auto& [name, member] = kFactors[i];
    const auto uses = [i](const Sample& sample) { return sample.terms[i].Total() > 0; };
    absl::StrAppendFormat(&fit.report, "%-26s %10.5g %10.3g %10d\n", name, CostFactors().*member,
                          factors.*member, std::ranges::count_if(seen.samples, uses));
  }
  absl::StrAppendFormat(&fit.report, "\nJudged on %d other layouts.\n%-26s %10s %10s %10s\n",
                        unseen.layouts.size(), "", "present", "fitted", "no scatter");
  for (const auto& [name, member] : {std::pair("choice, % of a plain copy", &Score::of_copy),
                                     std::pair("choice, % of the quickest", &Score::of_quickest),
                                     std::pair("worst, % of the quickest", &Score::worst)}) {
    absl::StrAppendFormat(&fit.report, "%-26s %10.1f %10.1f %10.1f\n", name,
                          100 * fit.present.*member, 100 * fit.fitted.*member,
                          100 * simple.*member);
  }
  absl::StrAppendFormat(&fit.report, "%-26s %10.1f %10.1f\n", "error of estimates, %",
                        100 * fit.present.error, 100 * fit.fitted.error);
  return fit;
}

}  // namespace bufsrv::kernels
