#include "deepnorm/probe.hpp"

#include "support/catch.hpp"
#include "support/names.hpp"

namespace deepnorm {
namespace {

std::vector<double> trial_rates(const ProbeSettings& settings, const Execution& execution) {
  const ProbeResult result = measure(settings, execution);
  std::vector<double> rates;
  for (const auto& trial : result.series[0].points[0].trials) rates.push_back(trial.value().rate);
  return rates;
}

TEST_CASE("threads change no bit, whether they share trials or one trial's kernels", "[slow]") {
  for (const Optimizer optimizer : every<Optimizer>()) {
    const ProbeSettings settings{.simulation = {.model = Model::encoder_decoder(2, 2),
                                                .shape = {.width = 210, .ffn = 470, .heads = 3},
                                                .batch = 7,
                                                .sequence_length = 29,
                                                .optimizer = optimizer,
                                                .trained = Trained::all},
                                 .trials = optimizer == Optimizer::sgd ? 3 : 1};
    CHECK(trial_rates(settings, {.threads = 1}) == trial_rates(settings, {.threads = 2}));
  }
}

TEST_CASE("too little memory for the tape changes no bit", "[slow]") {
  // The tape would take 65 MB.
  const ProbeSettings settings{.simulation = {.model = Model::encoder_decoder(100, 100)},
                               .trials = 2};
  CHECK(trial_rates(settings, {.threads = 2, .max_memory = 32e6}) == trial_rates(settings, {}));
}

TEST_CASE("tiles give the rates of whole matrices, and the same bits whatever is held", "[slow]") {
  for (const Optimizer optimizer : {Optimizer::sgd, Optimizer::adam}) {
    for (const Trained trained : {Trained::matrices, Trained::all}) {
      const ProbeSettings settings{.simulation = {.model = Model::encoder_decoder(4, 4),
                                                  .shape = {.width = 102, .ffn = 301, .heads = 3},
                                                  .batch = 3,
                                                  .sequence_length = 70,
                                                  .optimizer = optimizer,
                                                  .trained = trained},
                                   .trials = 1};
      const auto trial_on = [&](const Execution& execution) {
        return measure(settings, execution).series[0].points[0].trials[0].value();
      };
      const Trial tiled = trial_on({});
      const Trial whole = trial_on({.precision = Precision::float64});
      CHECK_CLOSE(tiled.rate, whole.rate, 2e-3);
      if (trained == Trained::matrices) CHECK_CLOSE(tiled.bound_ratio, whole.bound_ratio, 2e-3);
      // The tape would take 20 MB.
      CHECK(trial_on({.threads = 1, .max_memory = 30e6}).rate == tiled.rate);
    }
  }
}

TEST_CASE("back ends draw the same weights, at an odd shape too") {
  const ProbeSettings settings{.simulation = {.model = Model::encoder_decoder(3, 2),
                                              .shape = {.width = 15, .ffn = 19, .heads = 5},
                                              .batch = 3,
                                              .sequence_length = 7},
                               .trials = 2};
  const std::vector<double> exact = trial_rates(settings, {.precision = Precision::float64});
  const std::vector<double> fast = trial_rates(settings, {});
  CHECK(exact[0] != exact[1]);
  CHECK_CLOSE(fast[0], exact[0], 1e-3);
  CHECK_CLOSE(fast[1], exact[1], 1e-3);
}

TEST_CASE("the greatest depth that a refusal names does fit, and the next does not") {
  const auto refusal_at = [](std::int64_t layers) {
    const ProbeSettings settings{.simulation = {.model = Model::decoder_only(layers)}, .trials = 1};
    return test::refusal(
        [&] { measure(settings, {.max_memory = 2e7}, [](double) { return false; }); });
  };
  const std::string message = refusal_at(max_layers);
  const std::size_t number = message.find("that fits is ");
  REQUIRE(number != std::string::npos);
  const std::int64_t depth = std::stoll(message.substr(number + 13));
  CHECK_CONTAINS(refusal_at(depth), "nothing was thrown");
  CHECK_CONTAINS(refusal_at(depth + 1), "needs about");
}

TEST_CASE("a stack that blows up grows") {
  const Scheme exploding{.name = "x", .norm_sites = {.input = true}, .alpha = {.coefficient = 1e4}};
  const ProbeResult result = verify({.simulation = {.model = Model::encoder_only(8),
                                                    .recipes = {{.scheme = exploding}},
                                                    .shape = {.width = 8, .ffn = 8}},
                                     .depths = {1, 8},
                                     .trials = 2});
  CHECK(result.series[0].judgement->verdict == Verdict::grows);
  CHECK(std::isnan(result.series[0].points[1].rate()));
}

}  // namespace
}  // namespace deepnorm
