#pragma once

#include <vector>

namespace deepnorm {

/// Maps values to pixels, with room for all that it was given.
class Axis {
 public:
  /// Values with no place on the axis are ignored. `start` and `end` are in pixels.
  Axis(const std::vector<double>& values, bool is_log, double start, double end);

  [[nodiscard]] bool can_show(double value) const;
  [[nodiscard]] double pixel(double value) const;
  /// Round values, at most about nine.
  [[nodiscard]] std::vector<double> ticks() const;

 private:
  [[nodiscard]] double scaled(double value) const;

  bool is_log_;
  double start_;
  double end_;
  double low_ = 0;
  double high_ = 1;
};

}  // namespace deepnorm
