#include "experiment/sweep_grid.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "deepnorm/error.hpp"
#include "experiment/ladder.hpp"
#include "experiment/simulation.hpp"
#include "experiment/statistics.hpp"
#include "experiment/training_run.hpp"
#include "support/lists.hpp"

namespace deepnorm {
namespace {

/// Pre-norm stacks do best up to ten times above the centre.
constexpr int rates_on_each_side = 3;
constexpr double grid_ratio = 3;
/// η·rate at a grid's centre: how far the first step moves an output of size 1. Training breaks
/// down near one value of it, which tests/bench/starting_rate.py finds.
constexpr PerOptimizer<double> central_move{{0.1, 0.2, 0.03, 0.1}};

}  // namespace

bool SweepPoint::complete() const {
  return std::count(outcomes.begin(), outcomes.end(), std::nullopt) == 0;
}

std::vector<SweepOutcome> SweepPoint::outcomes_at(std::size_t rate) const {
  std::vector<SweepOutcome> own(outcomes.size() / learning_rates.size());
  for (std::size_t trial = 0; trial < own.size(); ++trial)
    own[trial] = outcomes.at(rate * own.size() + trial).value();
  return own;
}

double SweepPoint::final_loss(std::size_t rate) const {
  std::vector<double> losses;
  for (const SweepOutcome& outcome : outcomes_at(rate)) losses.push_back(outcome.final_loss);
  return mean(losses);
}

Diagnosis SweepPoint::diagnosis(std::size_t rate) const {
  Diagnosis worst = Diagnosis::learned;
  for (const SweepOutcome& outcome : outcomes_at(rate)) worst = std::max(worst, outcome.diagnosis);
  return worst;
}

std::optional<std::size_t> SweepPoint::best() const {
  std::optional<std::size_t> found;
  for (std::size_t rate = 0; rate < learning_rates.size(); ++rate) {
    if (diagnosis(rate) < Diagnosis::stalled && (!found || final_loss(rate) < final_loss(*found)))
      found = rate;
  }
  return found;
}

std::optional<std::size_t> SweepPoint::highest() const {
  for (std::size_t rate = learning_rates.size(); rate-- > 0;) {
    if (diagnosis(rate) < Diagnosis::stalled) return rate;
  }
  return std::nullopt;
}

ProbeSettings centring_probe(const SweepSettings& settings) {
  ProbeSettings probe{settings.training.simulation, settings.depths};
  probe.widths = settings.widths;
  probe.measures_kinds = false;
  probe.simulation.batch = Simulation{}.batch;
  probe.simulation.sequence_length = Simulation{}.sequence_length;
  return probe;
}

SweepResult plan_sweep(SweepSettings settings) {
  require_trainable(settings.training);
  const ProbeResult ladder = plan_probe(centring_probe(settings), false);
  settings.depths = ladder.settings.depths;
  settings.widths = ladder.settings.widths;
  std::vector<double>& rates = settings.learning_rates;
  std::for_each(rates.begin(), rates.end(), validate_learning_rate);
  sort_unique(rates);
  if (rates.size() > max_learning_rates)
    throw InputError(fmt::format("--lrs has over {} rates. Give fewer.", max_learning_rates));
  const std::int64_t grid = rates.empty() ? 2 * rates_on_each_side + 1 : std::ssize(rates);
  if (settings.trials < 1 ||
      settings.trials >
          max_sweep_trainings / (grid * std::ssize(ladder.series) * std::ssize(settings.depths))) {
    throw InputError(fmt::format(
        "schemes, depths, rates and trials must multiply to 1 to {} runs. Change --trials.",
        max_sweep_trainings));
  }
  SweepResult result{settings};
  for (const Series& series : ladder.series) {
    result.series.push_back({series.recipe});
    for (const Point& point : series.points)
      result.series.back().points.push_back(
          {point.model, rates, std::vector<std::optional<SweepOutcome>>(grid * settings.trials),
           point.width});
  }
  return result;
}

void centre_grids(SweepResult& result, const ProbeResult& probe) {
  const TrainingSettings& training = result.settings.training;
  for (std::size_t series = 0; series < result.series.size(); ++series) {
    auto measured = probe.series[series].points.begin();
    for (SweepPoint& point : result.series[series].points) {
      const double by_rule = central_move[training.simulation.optimizer] / (measured++)->rate();
      const double centre =
          by_rule > 0 && std::isfinite(by_rule) ? rounded(by_rule, 2) : training.learning_rate;
      for (int i = -rates_on_each_side; i <= rates_on_each_side; ++i)
        point.learning_rates.push_back(rounded(centre * std::pow(grid_ratio, i), 2));
    }
  }
}

std::vector<std::int64_t> trainings_of_shard(const SweepResult& result, std::size_t series,
                                             std::size_t point, const Shard& shard) {
  return dealt_to(shard, static_cast<std::int64_t>(point * result.series.size() + series),
                  std::ssize(result.series[series].points[point].outcomes));
}

}  // namespace deepnorm
