#include "experiment/verdict.hpp"
#include "report/simulator/reports.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm {
namespace {

struct OutsidePoint {
  int layers;
  int width;
  double rate;
  /// Of the one kind, which is left out if this is negative.
  double reach = -1;
};

Series judged_outside(const std::vector<OutsidePoint>& points) {
  const auto trials = [](double centre) { return std::vector{centre * 1.001, centre / 1.001}; };
  Json json;
  for (const auto& [layers, width, rate, reach] : points) {
    json["points"].push_back(
        {{"layers", layers}, {"width", width}, {"trials", trials(rate)}, {"token_similarity", 0}});
    if (reach >= 0) json["points"].back()["kinds"]["up"] = trials(reach);
  }
  return read_outside_rates(parse_json(json.dump(), "rates"), true).series;
}

Series with_reaches(double first, double middle, double last) {
  return judged_outside({{2, 64, 1, first}, {4, 128, 1, middle}, {16, 256, 1, last}});
}

TEST_CASE("a slope is taken against depth times width") {
  const Series both = judged_outside({{16, 256, 32}, {2, 64, 1}, {4, 128, 4}});
  CHECK_CLOSE(both.judgement->slope.value(), 1, 1e-9);
  CHECK(both.judgement->verdict == Verdict::grows);
  CHECK(judged_outside({{2, 64, 1}, {2, 256, 1}}).judgement->verdict == Verdict::bounded);
  CHECK(judged_outside({{2, 64, 1}, {2, 256, 2}}).judgement->verdict == Verdict::grows);
  CHECK(judged_outside({{2, 64, 1}, {2, 128, 2}}).judgement->verdict == Verdict::inconclusive);
  CHECK(judged_outside({{2, 64, 1}, {8, 64, 1}}).judgement->verdict == Verdict::inconclusive);
  CHECK_REFUSED(judged_outside({{2, 64, 1}, {2, 64, 1}}), "earlier point");
}

TEST_CASE("an outside kind spoils a flat total only if it would go on to lift it") {
  const Series rising = with_reaches(0.005, 0.02, 0.16);
  CHECK(rising.judgement->verdict == Verdict::grows);
  CHECK_CONTAINS(note_text(rising.judgement->doubts, RateSource::file), "update from up");
  CHECK_CLOSE(rising.kinds.at(0).slope.value(), 1, 1e-9);
  CHECK_CLOSE(rising.kinds.at(0).lr_multiplier.value(), 1.0 / 32, 1e-9);
  for (const Series& sound : {with_reaches(5e-8, 2e-7, 1.6e-6), with_reaches(0.1, 0.5, 0.52),
                              with_reaches(0, 0, 0), with_reaches(-1, -1, 0.5)}) {
    CHECK(sound.judgement->verdict == Verdict::bounded);
    CHECK(sound.kinds.at(0).verdict == Verdict::inconclusive);
    CHECK(sound.kinds.at(0).reach.size() == 3);
  }
  CHECK_FALSE(with_reaches(0, 0.1, 0.1).kinds.at(0).lr_multiplier);
}

TEST_CASE("a group's reach is the rate of a run in which no other group moves") {
  for (const Trained trained : {Trained::matrices, Trained::all}) {
    for (const std::optional<double> lr : {std::optional<double>(), std::optional(1e-3)}) {
      ProbeSettings settings{{Model::encoder_decoder(2, 2)}, {1, 2}, lr, 1};
      settings.simulation.shape = {.width = 16, .ffn = 32};
      settings.simulation.optimizer = Optimizer::adam;
      settings.simulation.trained = trained;
      const Series whole = measure(settings).series[0];
      CHECK(whole.kinds.size() == (trained == Trained::all ? 5 : 2));
      for (const KindReach& kind : whole.kinds) {
        auto& rates = settings.simulation.recipes[0].scheme.learning_rate[Optimizer::adam];
        rates = PerGroup<Rule>::filled({.coefficient = 0});
        rates[parse_name<Group>(kind.name, "kind")] = {};
        CHECK_CLOSE(kind.reach[1], measure(settings).series[0].points[1].rate(), 1e-4);
      }
    }
  }
}

TEST_CASE("a kind that grows under a flat total is not bounded", "[slow]") {
  // The norms reach as K, and their low rate hides that.
  Recipe recipe;
  recipe.scheme.learning_rate[Optimizer::sgd][Group::norm].coefficient = 1e-5;
  recipe.scheme.learning_rate[Optimizer::sgd][Group::last_bias].power = -0.5;
  const Series series =
      verify({{.model = Model::decoder_only(96), .recipes = {recipe}, .trained = Trained::all}})
          .series[0];
  CHECK(series.judgement->slope_interval->high < slope_threshold);
  CHECK(series.judgement->verdict == Verdict::grows);
  CHECK(series.judgement->doubts.at(0).tensors == "norm");
}

TEST_CASE("a point of a ladder of widths is the run of that shape") {
  const Shape shape{.width = 16, .ffn = 40, .heads = 4, .kv_heads = 2};
  const ProbeSettings ladder{.simulation = {.model = Model::decoder_only(1), .shape = shape},
                             .depths = {3, 1},
                             .trials = 1,
                             .widths = {48, 16}};
  ProbeSettings plain{.simulation = {.model = Model::decoder_only(3)}, .trials = 1};
  plain.simulation.shape = {.width = 48, .ffn = 120, .heads = 12, .kv_heads = 6};
  CHECK(measure(ladder).series[0].points.at(1).rate() == measure(plain).series[0].points[0].rate());
  CHECK_REFUSED(shape.at_width(18), "multiples of 4");
  CHECK_CONTAINS(test::sim("measure --arch decoder --depths 1,2 --widths 64,32").err, "falls");
  CHECK_CONTAINS(test::sim("sweep --arch decoder --depths 1,2,3 --widths 32,64").err, "as many");
}

}  // namespace
}  // namespace deepnorm
