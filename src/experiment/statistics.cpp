#include "experiment/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

namespace deepnorm {
namespace {

/// P(|T| < √ν·tan θ), by the finite series of Abramowitz and Stegun's 26.7.3 and 26.7.4.
double central_mass(double theta, std::int64_t nu) {
  const double cosine = std::cos(theta);
  const bool is_odd = nu % 2 == 1;
  double term = is_odd ? cosine : 1;
  double sum = 0;
  for (std::int64_t power = is_odd ? 1 : 0; power <= nu - 2; power += 2) {
    sum += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  const double series = std::sin(theta) * sum;
  return is_odd ? (theta + series) * 2 / std::numbers::pi : series;
}

Interval around(double centre, double standard_error, std::int64_t degrees_of_freedom) {
  const double margin = student_t_95(degrees_of_freedom) * standard_error;
  return {centre - margin, centre + margin};
}

template <class Measure>
std::vector<double> of_trials(const Point& point, Measure measure) {
  std::vector<double> values;
  values.reserve(point.trials.size());
  for (const auto& trial : point.trials) values.push_back(std::invoke(measure, trial.value()));
  return values;
}

double log_rate(const Trial& trial) { return std::log(trial.rate); }

std::optional<double> finite_mean(const std::vector<double>& values) {
  return std::isfinite(mean(values)) ? std::optional(mean(values)) : std::nullopt;
}

}  // namespace

double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

std::vector<double> width_corrections(const Point& point) {
  return of_trials(point, &Trial::width_correction);
}

Interval widened(const Interval& interval, double error) {
  return {interval.low - std::abs(error), interval.high + std::abs(error)};
}

double student_t_95(std::int64_t degrees_of_freedom) {
  // Beyond this the quantile changes by under 0.002%, and the series only gets longer.
  const std::int64_t nu = std::min<std::int64_t>(degrees_of_freedom, 100'000);
  double low = 0;
  double high = std::numbers::pi / 2;
  for (int halving = 0; halving < 56; ++halving) {
    const double middle = (low + high) / 2;
    (central_mass(middle, nu) < 0.95 ? low : high) = middle;
  }
  return std::sqrt(static_cast<double>(nu)) * std::tan(low);
}

Interval interval_of_mean(const std::vector<double>& values) {
  const double centre = mean(values);
  double squares = 0;
  for (const double value : values) squares += (value - centre) * (value - centre);
  const auto count = static_cast<double>(values.size());
  return around(centre, std::sqrt(squares / (count - 1) / count), std::ssize(values) - 1);
}

std::optional<LineFit> fit_line(const std::vector<double>& x, const std::vector<double>& y) {
  if (x.size() < 3 || std::ranges::count(x, x.front()) == std::ssize(x)) return std::nullopt;
  const double x_mean = mean(x);
  const double y_mean = mean(y);
  double xx = 0;
  double xy = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    xx += (x[i] - x_mean) * (x[i] - x_mean);
    xy += (x[i] - x_mean) * (y[i] - y_mean);
  }
  const double slope = xy / xx;
  double residuals = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    residuals += std::pow(y[i] - y_mean - slope * (x[i] - x_mean), 2);
  }
  const std::int64_t freedom = std::ssize(x) - 2;
  return LineFit{slope,
                 around(slope, std::sqrt(residuals / static_cast<double>(freedom) / xx), freedom)};
}

double Point::size() const {
  return static_cast<double>(model.sublayers()) *
         static_cast<double>(std::max<std::int64_t>(width, 1));
}

bool Point::complete() const { return std::count(trials.begin(), trials.end(), std::nullopt) == 0; }

double Point::rate() const {
  return trials.size() == 1 ? trials.front().value().rate
                            : std::exp(mean(of_trials(*this, log_rate)));
}

std::optional<Interval> Point::rate_interval() const {
  if (trials.size() < 2 || !(rate() > 0)) return std::nullopt;
  const Interval logs =
      widened(interval_of_mean(of_trials(*this, log_rate)), mean(width_corrections(*this)));
  if (!std::isfinite(std::exp(logs.high))) return std::nullopt;
  return Interval{std::exp(logs.low), std::exp(logs.high)};
}

std::optional<double> Point::bound_ratio() const {
  return finite_mean(of_trials(*this, &Trial::bound_ratio));
}

std::optional<double> Point::token_similarity(std::optional<Side> side) const {
  const Side own = side.value_or(model.sides().back());
  return finite_mean(of_trials(*this, [own](const Trial& t) { return t.token_similarity[own]; }));
}

}  // namespace deepnorm
