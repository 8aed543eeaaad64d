#include "experiment/verdict.hpp"

#include "experiment/ladder.hpp"
#include "experiment/statistics.hpp"
#include "report/simulator/reports.hpp"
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

Judgement judged(const std::vector<Point>& points, std::optional<double> learning_rate = {},
                 Precision precision = Precision::float32) {
  Ladder ladder{
      .learning_rate = learning_rate, .precision = precision, .theory_rules_out_collapse = true};
  for (const Point& point : points) ladder.rungs.push_back({point});
  return judge(ladder);
}

std::string note_of(const Judgement& judgement) {
  return note_text(judgement.doubts, RateSource::simulator);
}

/// Rates from outside at 6 and 48 layers, with more keys in each point.
OutsideRates outside(const std::string& more, const std::string& deep_trials = "[1.01, 0.99]") {
  return read_outside_rates(
      parse_json(R"({"points": [{"layers": 6, "trials": [1.01, 0.99])" + more +
                     R"(}, {"layers": 48, "trials": )" + deep_trials + more + "}]}",
                 "rates"),
      true);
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
  CHECK_CONTAINS(note_of(noisy), "--trials");
  const Judgement falling = judged(points_on_line(1, -0.3, 1.01));
  CHECK(falling.verdict == Verdict::bounded);
  CHECK_CONTAINS(note_of(falling), "vanishes");
}

TEST_CASE("a slope that cannot be trusted gives no verdict") {
  const auto doubt = [](const Judgement& judgement) {
    CHECK(judgement.verdict == Verdict::inconclusive);
    return note_of(judgement);
  };
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 1, 1.01, {6, 47}))), "less than 8x");
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 0, 1.01, {6}))), "less than 8x");
  CHECK_CONTAINS(doubt(judged(points_on_line(0, 0, 1.01))), "an update is 0");
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 0, 1.01), 1e-6)), "rounding");
  CHECK_CONTAINS(doubt(judged(points_on_line(1, 0, 1.01), 0.5)), "saturated");
  CHECK(judged(points_on_line(1, 0, 1.01), 1e-6, Precision::float64).verdict == Verdict::bounded);
  CHECK(judged(points_on_line(1, 0.5, 1.01), 0.5).verdict == Verdict::grows);
  CHECK(judged(points_on_line(std::nan(""), 0, 1)).verdict == Verdict::grows);
}

TEST_CASE("flat rates from outside are bounded only if nothing is in doubt") {
  using enum LadderDoubt::Kind;
  const std::string sound = R"(, "token_similarity": 0.1)";
  CHECK(outside(sound).series.judgement->verdict == Verdict::bounded);
  CHECK(outside("", "[8, 8.1]").series.judgement->verdict == Verdict::grows);
  const std::vector<std::pair<std::string, LadderDoubt::Kind>> cases{
      {"", no_similarity},
      {sound + R"(, "encoder_token_similarity": 0.99)", collapsed},
      {sound + R"(, "branch_share": 0.001)", muted},
      {sound + R"(, "moved_share": 0.5)", partly_moved},
      {sound + R"(, "gradient_is_cut": true)", gradient_cut},
      {sound + R"(, "has_unregistered_weights": true)", unregistered_weights},
      {sound + R"(, "larger_step_trials": [null])", larger_step_blew_up},
      {sound + R"(, "larger_step_trials": [0.5])", not_smooth}};
  for (const auto& each : cases) {
    CAPTURE(each.first);
    const Judgement judgement = outside(each.first).series.judgement.value();
    CHECK(judgement.verdict == Verdict::inconclusive);
    REQUIRE(judgement.doubts.size() == 1);
    CHECK(judgement.doubts[0].kind == each.second);
  }
}

TEST_CASE("an outside update that vanishes with depth is inconclusive") {
  const std::string sound = R"(, "token_similarity": 0.1)";
  const Judgement falling = outside(sound, "[0.25, 0.251]").series.judgement.value();
  CHECK(falling.verdict == Verdict::inconclusive);
  CHECK(has_doubt(falling.doubts, LadderDoubt::Kind::vanishing));
  CHECK(outside(sound, "[0.7, 0.701]").series.judgement->verdict == Verdict::bounded);
}

TEST_CASE("a ladder starts at the base, and runs to at least 8 times that") {
  for (const auto& [base, layers] : {std::pair{12, 32}, {24, 80}, {2, 400}, {40, 8}}) {
    Simulation simulation{.model = Model::decoder_only(layers)};
    simulation.recipes = {{.scheme = scheme_named("completep"), .base = Model::decoder_only(base)}};
    std::vector<Point> points = plan_probe({.simulation = simulation}, true).series[0].points;
    std::erase_if(points, [](const Point& point) { return !point.in_fit; });
    CHECK(points.front().model.depth() == base);
    CHECK(points.back().model.depth() >= std::max(layers, 8 * base));
  }
}

TEST_CASE("a remedy is worded for whoever measured the rates") {
  const OutsideRates noisy = outside("", "[2, 0.5]");
  CHECK_CONTAINS(note_text(noisy.doubts, RateSource::simulator), "More --trials,");
  CHECK_CONTAINS(outside_report(noisy, "verify", "pytorch").json, "More `trials=`,");
  const std::string for_file = outside_report(noisy, "judge", "file").json;
  CHECK_CONTAINS(for_file, "More trials,");
  CHECK_CONTAINS(for_file, "Give each point its token_similarity");
}

}  // namespace
}  // namespace deepnorm
