#include "experiment/starting_rate.hpp"

#include <cmath>

#include "experiment/ladder.hpp"
#include "support/numbers.hpp"

namespace deepnorm {

std::optional<double> rate_by_rule(const Point& point, Optimizer optimizer) {
  const double rate = starting_rule(optimizer).move / point.rate();
  return rate > 0 && std::isfinite(rate) ? std::optional(rounded(rate, 2)) : std::nullopt;
}

std::optional<double> starting_learning_rate(const ProbeResult& result, const Point& point) {
  const Simulation& s = result.settings.simulation;
  if (!point.complete() || !offers_starting_rate(s)) return std::nullopt;
  const bool is_sound =
      point.token_similarity() && collapse_of({point}).empty() &&
      doubt_about_step({point}, result.settings.learning_rate, result.precision).empty();
  return is_sound ? rate_by_rule(point, s.optimizer) : std::nullopt;
}

}  // namespace deepnorm
