#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "deepnorm/probe.hpp"
#include "support/numbers.hpp"

namespace deepnorm {

double mean(const std::vector<double>& values);

std::vector<double> width_corrections(const Point& point);
Interval widened(const Interval& interval, double error);

/// The t such that 95% of Student's distribution lies between −t and t.
double student_t_95(std::int64_t degrees_of_freedom);

/// Needs at least two values.
Interval interval_of_mean(const std::vector<double>& values);

struct LineFit {
  double slope = 0;
  Interval interval;
};

/// Least squares. Empty unless there are three points, and two different x.
std::optional<LineFit> fit_line(const std::vector<double>& x, const std::vector<double>& y);

}  // namespace deepnorm
