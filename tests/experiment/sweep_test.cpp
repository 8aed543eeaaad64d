#include "deepnorm/sweep.hpp"

#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm {
namespace {

SweepSettings small_sweep(std::int64_t steps) {
  SweepSettings settings{TrainingSettings(Model::encoder_only(2)), {}, {1e-3, 1e-2}, 2};
  settings.training.simulation.shape = {.width = 16, .ffn = 16};
  settings.training.steps = steps;
  return settings;
}

TEST_CASE("a run of a sweep has the bits of train") {
  SweepSettings settings = small_sweep(3);
  settings.depths = {1, 2};
  settings.training.warmup = 2;
  SECTION("reversing") {}
  SECTION("on text") { settings.training.text = test::source_path("data/model_families.json"); }
  const SweepPoint point = sweep(settings).series[0].points[1];
  TrainingSettings one = settings.training;
  one.learning_rate = 1e-2;
  one.trial = 1;
  CHECK(point.outcomes_at(1)[1].final_loss == train(one).histories[0].final_loss());
  CHECK(point.outcomes_at(1)[1].final_loss != point.outcomes_at(1)[0].final_loss);
}

TEST_CASE("one bad trial rules a rate out, however low its mean loss") {
  const auto run = [](double loss, Diagnosis diagnosis) {
    return SweepOutcome{loss, diagnosis, 300};
  };
  SweepPoint point{Model::encoder_only(1), {1, 2, 3}};
  point.outcomes = {run(1.5, Diagnosis::learning), run(1.5, Diagnosis::learning),
                    run(2.0, Diagnosis::learning), run(2.0, Diagnosis::learning),
                    run(0.0, Diagnosis::learned),  run(2.7, Diagnosis::stalled)};
  CHECK(point.best() == 0);
  CHECK(point.highest() == 1);
  point.outcomes[0]->diagnosis = point.outcomes[3]->diagnosis = Diagnosis::diverged;
  CHECK_FALSE(point.best());
  CHECK_FALSE(point.highest());
}

TEST_CASE("a hopeless run ends halfway, and train finds it stalled too", "[slow]") {
  SweepSettings settings = small_sweep(500);
  settings.learning_rates = {5e-3, 0.5};
  const SweepPoint point = sweep(settings).series[0].points[0];
  CHECK(point.outcomes_at(0)[0].steps == 500);
  CHECK(point.outcomes_at(1)[0].steps == 250);
  CHECK(point.diagnosis(1) == Diagnosis::stalled);
  settings.training.learning_rate = 0.5;
  CHECK(train(settings.training).histories[0].diagnosis == Diagnosis::stalled);
}

TEST_CASE("an encoder on text is never ended early, since it starts flat", "[slow]") {
  SweepSettings settings = small_sweep(210);
  settings.training.text = test::source_path("data/model_families.json");
  settings.learning_rates = {0.5};
  settings.trials = 1;
  CHECK(sweep(settings).series[0].points[0].outcomes_at(0)[0].steps == 210);
}

TEST_CASE("the grid is centred where the first step moves the output by 0.2") {
  SweepSettings settings = small_sweep(1);
  settings.learning_rates = {};
  const SweepPoint point = sweep(settings).series[0].points[0];
  CHECK_CLOSE(point.learning_rates.at(6) / point.learning_rates.at(0), 729, 0.1);
  Simulation probe = settings.training.simulation;
  probe.batch = 4;
  probe.sequence_length = 16;
  const double rate = measure({probe, settings.depths}).series[0].points[0].rate();
  CHECK_CLOSE(point.learning_rates.at(3) * rate, 0.2, 0.05);
}

}  // namespace
}  // namespace deepnorm
