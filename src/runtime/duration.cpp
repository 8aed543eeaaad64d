#include "runtime/duration.hpp"

#include <algorithm>

#include "experiment/ladder.hpp"
#include "experiment/narrow.hpp"
#include "experiment/simulation.hpp"
#include "experiment/sweep_grid.hpp"
#include "experiment/training_run.hpp"
#include "runtime/engine.hpp"

namespace deepnorm {
namespace {

/// The multiply-adds of `passes` over the network, and of Muon's iteration at this rank. Drawing or
/// updating a weight costs as much as using it on about 16 tokens.
double multiply_adds(const Network& network, Optimizer optimizer, double passes, Index rank) {
  const Dimensions& d = network.dimensions();
  const auto total = [&](const std::function<Index(const Module&)>& each) {
    return Network::Layout(network,
                           [&](const Graph& graph) {
                             Index sum = 0;
                             for (const Module& own : graph.modules) sum += each(own);
                             return sum;
                           })
        .total();
  };
  const double weights = total([](const Module& m) { return m.rows * m.columns; });
  const double attention = total(
      [&](const Module& m) { return m.role == Role::query ? 2 * m.rows * d.sequence_length : 0; });
  const double iteration =
      rule_of(optimizer).from_factors == nullptr ? 0 : total([&](const Module& m) {
        const Index side = std::min({m.rows, m.columns, rank});
        return side * side * (2 * std::max(m.rows, m.columns) + side) / 1024;
      });
  return passes * (weights + attention) * static_cast<double>(d.tokens() + 16) +
         5 * 1024 * iteration;
}

double seconds_for(double work, const Execution& execution) {
  // Each thread's multiply-adds in a second, on an ordinary machine.
  constexpr double simd_rate = 25e9;
  constexpr double reference_rate = 3e9;
  const BackendUsed used = choose_engine(execution).used;
  if (used.kind == BackendKind::cuda) return 0;
  return work / std::min(used.threads, usable_cores()) /
         (used.kind == BackendKind::simd ? simd_rate : reference_rate);
}

}  // namespace

double estimated_seconds(const ProbeSettings& settings, bool is_verification,
                         const Execution& execution) {
  const Simulation& s = settings.simulation;
  double work = 0;
  for (const Series& series : plan_probe(settings, is_verification).series) {
    for (const Point& point : series.points) {
      for (const std::int64_t width : point.measured_widths) {
        const Network network = measured_network(s, point, series.recipe, width);
        work += multiply_adds(network, s.optimizer, 5, network.dimensions().tokens());
      }
    }
  }
  return seconds_for(work * static_cast<double>(settings.trials), execution);
}

double estimated_seconds(const TrainingSettings& settings, const Execution& execution) {
  require_trainable(settings);
  const Simulation& s = settings.simulation;
  double work = 0;
  for (const Recipe& recipe : s.recipes)
    work += multiply_adds(training_network(settings, s.model, recipe), s.optimizer, 4, max_ffn);
  return seconds_for(work * static_cast<double>(settings.steps), execution);
}

double estimated_seconds(const SweepSettings& settings, const Execution& execution) {
  double seconds = 0;
  const SweepResult plan = plan_sweep(settings);
  for (const SweepPoint& point : plan.series.front().points) {
    TrainingSettings own = settings.training;
    own.simulation = at_size(own.simulation, point.model, point.width);
    seconds += estimated_seconds(own, execution) * static_cast<double>(point.outcomes.size());
  }
  return seconds;
}

}  // namespace deepnorm
