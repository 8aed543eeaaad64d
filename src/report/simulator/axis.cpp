#include "report/simulator/plot.hpp"

#include <algorithm>
#include <cmath>

namespace deepnorm {
namespace {

/// The least of 1, 2 and 5 times a power of ten that is not below `size`.
double round_step(double size) {
  const double decade = std::pow(10, std::floor(std::log10(size)));
  for (const double factor : {1, 2, 5}) {
    if (factor * decade >= size) return factor * decade;
  }
  return 10 * decade;
}

}  // namespace

Axis::Axis(const std::vector<double>& values, bool is_log, double start, double end,
           double least_linear_span)
    : is_log_(is_log), least_step_(is_log ? 1 : least_linear_span / 2), start_(start), end_(end) {
  std::vector<double> shown;
  for (const double value : values) {
    if (can_show(value)) shown.push_back(scaled(value));
  }
  if (shown.empty()) return;
  low_ = *std::min_element(shown.begin(), shown.end());
  high_ = *std::max_element(shown.begin(), shown.end());
  // A narrow range would make noise look like growth.
  const double least_span = is_log ? 1 : least_linear_span;
  const double margin = std::max((least_span - (high_ - low_)) / 2, 0.04 * (high_ - low_));
  low_ -= margin;
  high_ += margin;
}

bool Axis::can_show(double value) const {
  return is_log_ ? value > 1e-250 && value < 1e250 : std::abs(value) < 1e15;
}

double Axis::scaled(double value) const { return is_log_ ? std::log10(value) : value; }

double Axis::pixel(double value) const {
  return start_ + (end_ - start_) * (scaled(value) - low_) / (high_ - low_);
}

std::vector<double> Axis::ticks() const {
  const double span = high_ - low_;
  const double step = std::max(least_step_, round_step(span / 8));
  const bool subdivides = is_log_ && span < 3;
  std::vector<double> ticks;
  // NOLINTNEXTLINE(bugprone-float-loop-counter): it holds whole numbers.
  for (double count = std::floor(low_ / step); count * step <= high_; ++count) {
    for (const double factor : {1, 2, 5}) {
      const double tick = is_log_ ? factor * std::pow(10, count * step) : count * step + 0.0;
      if (scaled(tick) >= low_ && scaled(tick) <= high_) ticks.push_back(tick);
      if (!subdivides) break;
    }
  }
  return ticks;
}

}  // namespace deepnorm
