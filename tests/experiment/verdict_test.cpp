#include "experiment/ladder.hpp"
#include "experiment/statistics.hpp"
#include "support/catch.hpp"

namespace deepnorm {
namespace {

/// Two trials at each depth, a factor of `scatter` to either side of rate·layers^slope.
std::vector<Point> points_on_line(double rate, double slope, double scatter,
                                  const std::vector<std::int64_t>& depths = {6, 24, 96}) {
  std::vector<Point> points;
  for (const std::int64_t layers : depths) {
    const double centre = rate * std::pow(static_cast<double>(layers), slope);
    points.push_back(
        {Model::encoder_only(layers), {Trial{centre * scatter}, Trial{centre / scatter}}});
  }
  return points;
}

Judgement judged(const std::vector<Point>& points, std::optional<double> learning_rate = {}) {
  return judge(points, learning_rate, Precision::float32);
}

TEST_CASE("Student's t matches SciPy's") {
  CHECK_CLOSE(student_t_95(1), 12.706204736174694, 1e-12);
  CHECK_CLOSE(student_t_95(2), 4.302652729749462, 1e-12);
  CHECK_CLOSE(student_t_95(7), 2.364624251592784, 1e-12);
  CHECK_CLOSE(student_t_95(38), 2.0243941639119694, 1e-12);
  CHECK_CLOSE(student_t_95(1000), 1.9623390808264083, 1e-11);
}

TEST_CASE("a line and a point, worked by hand") {
  // The residuals are −0.3, 0.9, −0.9 and 0.3, and Σ(x − x̄)² is 5.
  const LineFit fit = fit_line({0, 1, 2, 3}, {0, 2, 1, 3}).value();
  CHECK_CLOSE(fit.slope, 0.8, 1e-14);
  CHECK_CLOSE(fit.interval.high, 0.8 + 4.302652729749462 * std::sqrt(0.9 / 5), 1e-12);
  const Point point{Model::encoder_only(6), {Trial{1, 0.1}, Trial{4, 0.3}}};
  CHECK_CLOSE(point.rate(), 2, 1e-15);
  CHECK_CLOSE(point.rate_interval()->high, 2 * std::pow(2, 12.706204736174694), 1e-11);
  CHECK_CLOSE(*point.bound_ratio(), 0.2, 1e-15);
}

TEST_CASE("the default ladder") {
  using Depths = std::vector<std::int64_t>;
  CHECK(default_ladder(Model::encoder_decoder(100, 30)) == Depths{6, 12, 24, 49, 100});
  CHECK(default_ladder(Model::decoder_only(30)) == Depths{6, 12, 24, 30, 48, 96});
  const ProbeResult plan = plan_probe({.simulation = {.model = Model::encoder_only(2)}}, true);
  CHECK(plan.settings.depths == Depths{2, 6, 12, 24, 48, 96});
  CHECK_FALSE(plan.series[0].points[0].in_fit);
  CHECK(plan.series[0].points[1].in_fit);
  Model cyclic = Model::encoder_only(100);
  cyclic.stacks[Side::encoder]->pattern = parse_pattern("attn/ffn/ffn/ffn/ffn");
  CHECK(default_ladder(cyclic) == Depths{5, 10, 25, 50, 100});
}

TEST_CASE("the verdict follows the slope's interval") {
  CHECK(judged(points_on_line(1, 0.05, 1.01)).verdict == Verdict::bounded);
  CHECK(judged(points_on_line(1, 0.15, 1.01)).verdict == Verdict::grows);
  const Judgement noisy = judged(points_on_line(1, 0.05, 2));
  CHECK(noisy.verdict == Verdict::inconclusive);
  CHECK_CONTAINS(noisy.note, "--trials");
  const Judgement falling = judged(points_on_line(1, -0.3, 1.01));
  CHECK(falling.verdict == Verdict::bounded);
  CHECK_CONTAINS(falling.note, "vanishes");
}

TEST_CASE("a slope that cannot be trusted gives no verdict") {
  const auto doubt = [](const Judgement& judgement) {
    CHECK(judgement.verdict == Verdict::inconclusive);
    return judgement.note;
  };
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 1, 1.01, {6, 47}))), "less than 8x");
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 0, 1.01, {6}))), "less than 8x");
  CHECK_CONTAINS(doubt(judged(points_on_line(0, 0, 1.01))), "rate is 0");
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 0, 1.01), 1e-6)), "rounding");
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 0, 1.01), 0.5)), "saturated");
  CHECK(judge(points_on_line(1, 0, 1.01), 1e-6, Precision::float64).verdict == Verdict::bounded);
  CHECK(judged(points_on_line(1, 0.5, 1.01), 0.5).verdict == Verdict::grows);
  CHECK(judged(points_on_line(std::nan(""), 0, 1)).verdict == Verdict::grows);
}

}  // namespace
}  // namespace deepnorm
