#include <algorithm>
#include <cmath>

#include "deepnorm/probe.hpp"
#include "experiment/statistics.hpp"

namespace deepnorm {
namespace {

std::vector<double> log_rates(const Point& point) {
  std::vector<double> logs;
  logs.reserve(point.trials.size());
  for (const auto& trial : point.trials) logs.push_back(std::log(trial.value().rate));
  return logs;
}

}  // namespace

bool Point::complete() const {
  return std::all_of(trials.begin(), trials.end(), [](const auto& t) { return t.has_value(); });
}

double Point::rate() const {
  return trials.size() == 1 ? trials.front().value().rate : std::exp(mean(log_rates(*this)));
}

std::optional<Interval> Point::rate_interval() const {
  if (trials.size() < 2 || !(rate() > 0)) return std::nullopt;
  const Interval logs = interval_of_mean(log_rates(*this));
  return Interval{std::exp(logs.low), std::exp(logs.high)};
}

std::optional<double> Point::bound_ratio() const {
  double sum = 0;
  for (const auto& trial : trials) sum += trial.value().bound_ratio;
  return std::isfinite(sum) ? std::optional(sum / static_cast<double>(trials.size()))
                            : std::nullopt;
}

}  // namespace deepnorm
