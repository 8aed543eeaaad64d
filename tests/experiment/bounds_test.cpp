#include "deepnorm/growth.hpp"
#include "deepnorm/probe.hpp"
#include "experiment/ladder.hpp"
#include "formats/depths.hpp"
#include "report/simulator/reports.hpp"
#include "support/catch.hpp"
#include "theory/optimizers.hpp"

namespace deepnorm {
namespace {

std::vector<Model> paper_models(std::int64_t layers) {
  return {Model::encoder_only(layers), Model::decoder_only(layers),
          Model::encoder_decoder(layers, layers)};
}

Model with_pattern(Model model, const char* pattern) {
  model.stacks[model.sides().back()]->pattern = parse_pattern(pattern);
  return model;
}

/// On the default ladder. Kinds cost time, so only a decoder with multipliers answers for them.
std::string verdict_on(const Simulation& simulation) {
  const bool measures_kinds =
      simulation.recipes[0].base && simulation.model.arch() == Arch::decoder;
  const Judgement judgement = verify({.simulation = simulation, .measures_kinds = measures_kinds})
                                  .series[0]
                                  .judgement.value();
  UNSCOPED_INFO("slope " << judgement.slope.value_or(0) << ' '
                         << note_text(judgement.doubts, RateSource::simulator));
  return name_of(judgement.verdict);
}

/// From 256 to 2,048 layers, where the leading term rules, on a narrow stack.
Interval deep_slope(Simulation simulation) {
  simulation.shape = {.width = 32, .ffn = 64};
  simulation.batch = 2;
  simulation.sequence_length = 8;
  const ProbeResult result = verify(
      {.simulation = simulation, .depths = {256, 2048}, .trials = 4, .measures_kinds = false});
  return result.series[0].judgement->slope_interval.value();
}

/// Predictions are a quarter apart, and the fitted slope must be nearest to its own.
void check_slope(const Interval& measured, double expected) {
  const double slope = (measured.low + measured.high) / 2;
  CAPTURE(slope, measured.low, measured.high, expected);
  CHECK(std::abs(slope - expected) < 0.125);
  CHECK(measured.low <= expected + slope_threshold);
  CHECK(measured.high >= expected - slope_threshold);
  CHECK(measured.high - measured.low < 0.4);
}

TEST_CASE("from 6 to 100 layers, only DeepNorm with both its constants is bounded", "[slow]") {
  Scheme alpha_alone = scheme_named("deepnorm");
  alpha_alone.gain = {};
  Scheme beta_alone = scheme_named("deepnorm");
  beta_alone.alpha = {};
  for (const Model& model : paper_models(100)) {
    CAPTURE(title_of(model));
    const Series deepnorm = verify({.simulation = {.model = model}}).series[0];
    CHECK(deepnorm.judgement->verdict == Verdict::bounded);
    for (const Point& point : deepnorm.points) CHECK(point.bound_ratio().value() < 1);
    for (const Scheme& scheme :
         {scheme_named("postln"), scheme_named("preln"), alpha_alone, beta_alone}) {
      CAPTURE(scheme.name, scheme.alpha.power);
      CHECK(verdict_on({.model = model, .recipes = {{.scheme = scheme}}}) == "grows");
    }
    CHECK(verdict_on({.model = model, .optimizer = Optimizer::adam}) == "grows");
  }
}

TEST_CASE("multipliers bound a step on every tensor, for every optimizer", "[slow]") {
  for (const Model& model : paper_models(100)) {
    for (const Optimizer optimizer : every<Optimizer>()) {
      CAPTURE(title_of(model), name_of(optimizer));
      Simulation simulation{.model = model, .optimizer = optimizer, .trained = Trained::all};
      CHECK(verdict_on(simulation) == "grows");
      simulation.recipes = {{.base = model.at_depth(6)}};
      CHECK(verdict_on(simulation) == "bounded");
    }
  }
}

TEST_CASE("CompleteP and Depth-muP do not grow from a base depth, at which they are Pre-LN",
          "[slow]") {
  const Model base = Model::decoder_only(6);
  for (const char* name : {"completep", "depth-mup"}) {
    for (const Optimizer optimizer : {Optimizer::sgd, Optimizer::adam, Optimizer::muon}) {
      CAPTURE(name, name_of(optimizer));
      Simulation simulation{.model = Model::decoder_only(96),
                            .recipes = {{.scheme = scheme_named(name), .base = base}},
                            .optimizer = optimizer,
                            .trained = Trained::all};
      CHECK(verdict_on(simulation) != "grows");
      simulation.model = base;
      simulation.recipes.push_back({scheme_named("preln")});
      const std::vector<Series> both = measure({.simulation = simulation, .trials = 1}).series;
      CHECK(both[0].points[0].trials[0].value().rate == both[1].points[0].trials[0].value().rate);
    }
  }
}

TEST_CASE("any stack of two-matrix branches is bounded under the one derivation", "[slow]") {
  for (const char* pattern : {"ffn,attn,ffn", "attn", "ffn", "attn+ffn"}) {
    CAPTURE(pattern);
    CHECK(verdict_on({.model = with_pattern(Model::encoder_only(96), pattern)}) == "bounded");
  }
  const Model sparse = with_pattern(Model::encoder_decoder(48, 96), "attn,ffn/attn,cross,ffn");
  CHECK(verdict_on({.model = sparse}) == "bounded");
  CHECK(verdict_on({.model = Model::decoder_only(96),
                    .shape = {.activation = Activation::swiglu, .norm = Norm::rmsnorm}}) ==
        "bounded");
}

TEST_CASE("a Conformer grows as predicted, and the alpha that we give restores it", "[slow]") {
  const Model conformer = with_pattern(Model::encoder_only(96), "ffn,attn,conv,ffn");
  for (const Optimizer optimizer : every<Optimizer>()) {
    CAPTURE(name_of(optimizer));
    check_slope(deep_slope({.model = conformer, .optimizer = optimizer}),
                predict_growth(conformer, {}, optimizer).slope.value()[Trained::matrices]);
  }
  CHECK(verdict_on({.model = conformer, .recipes = {{.base = conformer.at_depth(6)}}}) ==
        "bounded");
  Recipe restored;
  restored.scheme.alpha = {.power = 0.5, .coupling_power = 0.5};
  restored.scheme.paper_rounding = false;
  Model speech = Model::encoder_decoder(96, 96);
  speech.stacks[Side::encoder] = conformer.stack(Side::encoder);
  for (const Model& model : {conformer, speech}) {
    const StackConstants encoder = derive(model, restored).encoder();
    CHECK_CLOSE(encoder.alpha, restoring_alpha(model.stack(Side::encoder), encoder).value(), 1e-12);
    CHECK(verdict_on({.model = model, .recipes = {restored}}) == "bounded");
  }
}

TEST_CASE("the schemes that the theory does not cover have the slopes of a PyTorch probe",
          "[slow]") {
  // Under SGD on the matrices, and Adam on all, to one decimal and from four trials.
  const std::vector<std::pair<const char*, std::array<double, 2>>> slopes{
      {"sandwich", {0.5, 0.7}}, {"mixln", {1.3, 1.1}}, {"lns", {0.3, 0.6}}, {"keel", {0, 0.5}}};
  for (const auto& [name, expected] : slopes) {
    Simulation simulation{Model::decoder_only(96), {{scheme_named(name)}}};
    CHECK_FALSE(predict_growth(simulation.model, simulation.recipes[0], Optimizer::sgd).slope);
    for (const double slope : expected) {
      INFO(name);
      const Interval measured = verify({.simulation = simulation, .measures_kinds = false})
                                    .series[0]
                                    .judgement->slope_interval.value();
      CAPTURE(measured.low, measured.high, slope);
      CHECK(measured.low <= slope + slope_threshold);
      CHECK(measured.high >= slope - slope_threshold);
      simulation.optimizer = Optimizer::adam;
      simulation.trained = Trained::all;
    }
  }
}

TEST_CASE("each group alone has the reach that the table gives", "[slow]") {
  // With α = K^(1/4) and β ∝ K^(−1/4), in the order of Group.
  const PerOptimizer<PerGroup<double>> powers{{{{{0, -0.5, 0.5, 1, 0}},
                                                {{0.5, 0.25, 0.75, 1, 0.5}},
                                                {{0.25, 0.25, 0.75, 1, 0.5}},
                                                {{0.5, 0.25, 0.75, 1, 0.5}}}}};
  for (const Optimizer optimizer : every<Optimizer>()) {
    for (const Group group : every<Group>()) {
      CAPTURE(name_of(optimizer), name_of(group));
      Recipe recipe;
      recipe.scheme.learning_rate[optimizer] = PerGroup<Rule>::filled({.coefficient = 0});
      recipe.scheme.learning_rate[optimizer][group] = {};
      // A bias takes Adam's step under LAMB, so the query's is left out there.
      const bool weights_only = group == Group::query_key && optimizer == Optimizer::lamb;
      check_slope(deep_slope({.model = Model::decoder_only(1),
                              .recipes = {recipe},
                              .optimizer = optimizer,
                              .trained = weights_only ? Trained::matrices : Trained::all}),
                  powers[optimizer][group]);
    }
  }
}

TEST_CASE("each kind has its predicted slope in width, and a base width flattens it", "[slow]") {
  // Of the matrices and of the vectors.
  const PerOptimizer<std::pair<double, double>> powers{{{{0.5, -0.5}, {1, 0}, {0.5, 0}, {0.5, 0}}}};
  for (const Optimizer optimizer : every<Optimizer>()) {
    const Simulation simulation{
        .model = Model::decoder_only(2),
        .recipes = {{},
                    {.base_width = 64},
                    {.scheme = scheme_named("completep"), .base_width = 64}},
        .batch = 2,
        .optimizer = optimizer,
        .trained = Trained::all};
    const ProbeResult result =
        verify({.simulation = simulation, .trials = 4, .widths = {64, 128, 512}});
    for (const Series& series : result.series) {
      CAPTURE(name_of(optimizer), series.recipe.scheme.name, series.recipe.base_width.has_value());
      const auto [matrices, vectors] =
          series.recipe.base_width ? std::pair(0.0, 0.0) : powers[optimizer];
      CHECK(predicted_slope(result, series) == matrices);
      CHECK((series.judgement->verdict == Verdict::grows) == !series.recipe.base_width);
      CHECK(series.kinds.size() == 5);
      for (const KindReach& kind : series.kinds) {
        CAPTURE(kind.name);
        check_slope(kind.slope_interval.value(),
                    kind.name == "matrices" || kind.name == "query_key" ? matrices : vectors);
      }
    }
  }
}

TEST_CASE("a base bounds a ladder in width and depth together", "[slow]") {
  const Model base = Model::decoder_only(2);
  const Simulation simulation{
      .model = base,
      .recipes = {{.base = base, .base_width = 64},
                  {.scheme = scheme_named("completep"), .base = base, .base_width = 64},
                  {.base = base}},
      .optimizer = Optimizer::adam,
      .trained = Trained::all};
  const ProbeResult result = verify(
      {.simulation = simulation, .depths = {2, 4, 16}, .trials = 4, .widths = {64, 128, 256}});
  CHECK(result.series[0].judgement->verdict == Verdict::bounded);
  CHECK(result.series[1].judgement->verdict == Verdict::bounded);
  CHECK(result.series[2].judgement->verdict == Verdict::grows);
  // The width's 4 of the ladder's 32.
  CHECK_CLOSE(predicted_slope(result, result.series[2]).value(), 0.4, 1e-12);
  check_slope(result.series[2].judgement->slope_interval.value(), 0.4);
}

TEST_CASE("every predicted slope is measured", "[slow]") {
  const Model decoder = Model::decoder_only(1);
  const std::vector<std::pair<Model, Recipe>> cases{
      {decoder, {}},
      {Model::encoder_decoder(1, 1), {}},
      {decoder, {.base = Model::decoder_only(6)}},
      {decoder, {.scheme = scheme_named("deepnorm-adam")}},
      {decoder, {.scheme = scheme_named("deepnorm-lamb")}},
      {decoder, {.scheme = scheme_named("completep"), .base = Model::decoder_only(6)}},
      {decoder, {.scheme = scheme_named("depth-mup")}}};
  for (const auto& [model, recipe] : cases) {
    for (const Optimizer optimizer : every<Optimizer>()) {
      const PerTrained<double> predicted = predict_growth(model, recipe, optimizer).slope.value();
      for (const Trained trained : every<Trained>()) {
        INFO(title_of(model) << ' ' << recipe.scheme.name << (recipe.base ? " with a base " : " ")
                             << name_of(optimizer) << ' ' << name_of(trained));
        // Each group's reach is measured above, so the two later rules need only the two ends.
        if ((optimizer == Optimizer::muon || !recipe.scheme.norm_sites.sum) &&
            trained == Trained::linear)
          continue;
        Recipe leading = recipe;
        // Under Adam the matrices have far more entries than the biases, and still outweigh them at
        // 2,048 layers. So they are held still, which leaves the leading term.
        if (optimizer == Optimizer::adam && trained == Trained::linear) {
          leading.scheme.learning_rate[optimizer][Group::matrices].coefficient = 0;
          leading.scheme.learning_rate[optimizer][Group::query_key].coefficient = 0;
        }
        check_slope(
            deep_slope(
                {.model = model, .recipes = {leading}, .optimizer = optimizer, .trained = trained}),
            predicted[trained]);
      }
    }
  }
}

}  // namespace
}  // namespace deepnorm
