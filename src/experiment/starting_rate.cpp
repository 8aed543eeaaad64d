#include "experiment/starting_rate.hpp"

#include <cmath>

#include "support/numbers.hpp"

namespace deepnorm {

std::optional<double> rate_by_rule(const Point& point, Optimizer optimizer) {
  const double rate = starting_rule(optimizer).move / point.rate();
  return rate > 0 && std::isfinite(rate) ? std::optional(rounded(rate, 2)) : std::nullopt;
}

std::optional<double> trusted_starting_rate(const Ladder& ladder, Optimizer optimizer) {
  const Point& point = ladder.rungs.at(0).point;
  const bool is_sound = point.token_similarity() && doubts_about(ladder).empty();
  return is_sound ? rate_by_rule(point, optimizer) : std::nullopt;
}

std::optional<double> starting_learning_rate(const ProbeResult& result, const Recipe& recipe,
                                             const Point& point) {
  const Simulation& s = result.settings.simulation;
  if (!point.complete() || !offers_starting_rate(s)) return std::nullopt;
  return trusted_starting_rate(simulated_ladder(result, recipe, {point}), s.optimizer);
}

}  // namespace deepnorm
