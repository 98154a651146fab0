// The fit of the planner's cost model, on a made-up GPU whose true costs are known.
#include "bench/cost_fit.h"

#include <random>

#include "tests/cpp/support.h"

namespace bufsrv::kernels {
namespace {

using test::Must;

// Fits to the times that `truth` predicts, each off by up to the share `noise`.
CostFit FitTo(const CostFactors& truth, double noise, int layouts,
              absl::Duration time = absl::Hours(1)) {
  alignas(256) static std::byte unread[1];
  std::mt19937 random(layouts);
  const auto timer = [&](const Problem& problem, Tuning tuning) {
    std::optional<double> cost;
    tuning.on_estimate = [&](const auto& estimate) { cost = estimate(truth).Total(); };
    const Cast cast = MakePlan(problem, {}, tuning).common().cast;
    const double share = cost ? (cast.from_size + cast.to_size) / *cost : 0.9;
    return share * std::uniform_real_distribution(1 - noise, 1 + noise)(random);
  };
  return Must(FitCosts({.src = unread, .dst = unread, .time = time, .layouts = layouts}, timer));
}

constexpr CostFactors kOtherGpu = {.tile_write = 1.5,
                                   .tile_latency = 100000,
                                   .scatter_unaligned_line = 60,
                                   .scatter_partial_sector = 30,
                                   .scatter_latency = 15000};

TEST(CostFitTest, ThePresentFactorsStayIfTheyAreRight) {
  const CostFit fit = FitTo({}, 0, 150);
  EXPECT_LT(fit.present.error, 1e-9);  // So the planner's costs are linear in the factors.
  EXPECT_LT(fit.fitted.error, 1e-6);
  EXPECT_DOUBLE_EQ(fit.fitted.of_copy, fit.present.of_copy);
}

TEST(CostFitTest, OtherFactorsAreRecoveredFromNoisyTimes) {
  const CostFit fit = FitTo(kOtherGpu, 0.005, 1200);
  for (const auto member :
       {&CostFactors::tile_write, &CostFactors::tile_latency, &CostFactors::scatter_unaligned_line,
        &CostFactors::scatter_partial_sector, &CostFactors::scatter_latency,
        &CostFactors::scatter_write}) {
    EXPECT_NEAR(fit.factors.*member / kOtherGpu.*member, 1, 0.1) << fit.report;
  }
  EXPECT_GT(fit.present.error, 0.05);
  EXPECT_LT(fit.fitted.error, 0.01);
  EXPECT_GT(fit.fitted.of_quickest, fit.present.of_quickest);
}

TEST(CostFitTest, ItStopsWhenItsTimeIsUp) {
  EXPECT_THAT(FitTo(kOtherGpu, 0, 150, absl::ZeroDuration()).report,
              testing::HasSubstr("Judged on 1 other layouts"));
}

}  // namespace
}  // namespace bufsrv::kernels
