#include "experiment/narrow.hpp"

#include <cmath>

#include "experiment/ladder.hpp"
#include "experiment/verdict.hpp"
#include "support/catch.hpp"

namespace deepnorm {
namespace {

ProbeSettings wide_probe(std::int64_t layers, std::int64_t width) {
  ProbeSettings settings{.simulation = Simulation{.model = Model::decoder_only(layers)}};
  settings.simulation.shape = {.width = width, .ffn = width, .heads = width / 64};
  settings.estimates_width = true;
  return settings;
}

TEST_CASE("an estimate is exact where the powers leave a term in 1/width") {
  const Point point = plan_probe(wide_probe(20, 4096), false).series[0].points[0];
  REQUIRE(point.measured_widths == std::vector<std::int64_t>{64, 128, 256});
  const auto rate_at = [](std::int64_t width) {
    return 3 * std::exp(20 / static_cast<double>(width));
  };
  std::vector<Trial> measured(3);
  for (int i = 0; i < 3; ++i) measured[i].rate = rate_at(point.measured_widths[i]);
  CHECK_CLOSE(estimate(point, measured).rate, rate_at(4096), 1e-12);
}

TEST_CASE("rates that follow no power of the width get no verdict") {
  ProbeSettings settings = wide_probe(24, 4096);
  settings.depths = {24, 192};
  for (const double correction : {0.05, 0.5}) {
    ProbeResult result = plan_probe(settings, true);
    for (Point& point : result.series[0].points) {
      for (auto& trial : point.trials) {
        trial = Trial{.rate = 1 + 0.001 * static_cast<double>(&trial - point.trials.data())};
        trial->token_similarity[Side::decoder] = 0;
        trial->width_correction = correction;
      }
    }
    judge_all(result);
    const Judgement& judgement = result.series[0].judgement.value();
    CHECK(has_doubt(judgement.doubts, LadderDoubt::Kind::no_power) == (correction > 0.2));
    CHECK(judgement.verdict == (correction > 0.2 ? Verdict::inconclusive : Verdict::bounded));
  }
}

TEST_CASE("an estimate is within 15% of a run at the real width", "[slow]") {
  for (const Optimizer optimizer : {Optimizer::sgd, Optimizer::adam, Optimizer::lamb}) {
    CAPTURE(name_of(optimizer));
    ProbeSettings settings = wide_probe(13, 768);
    settings.simulation.optimizer = optimizer;
    settings.simulation.trained = Trained::all;
    settings.trials = 4;
    const Point estimated = measure(settings).series[0].points[0];
    REQUIRE(estimated.is_estimated());
    settings.estimates_width = false;
    settings.trials = 2;
    CHECK_CLOSE(estimated.rate(), measure(settings).series[0].points[0].rate(), 0.15);
  }
}

TEST_CASE("an estimate makes up for the smaller heads of its runs", "[slow]") {
  ProbeSettings settings = wide_probe(13, 1024);
  settings.simulation.shape = {.width = 1024, .ffn = 256, .heads = 8, .kv_heads = 1};
  settings.simulation.recipes = {{.scheme = scheme_named("keel")}};
  settings.simulation.optimizer = Optimizer::adam;
  settings.trials = 4;
  const Point estimated = measure(settings).series[0].points[0];
  settings.estimates_width = false;
  settings.trials = 2;
  CHECK_CLOSE(estimated.rate(), measure(settings).series[0].points[0].rate(), 0.08);
}

}  // namespace
}  // namespace deepnorm
