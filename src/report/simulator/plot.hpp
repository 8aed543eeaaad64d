#pragma once

#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace deepnorm {

inline constexpr double no_value = std::numeric_limits<double>::quiet_NaN();

/// A value that is missing, or has no place on a log axis, leaves a gap and is counted in the
/// legend.
struct PlotPoint {
  double x = 0;
  double y = no_value;
  double low = no_value;
  double high = no_value;
  /// The line is not drawn from the point before to this one.
  bool starts_piece = false;
};

struct PlotLine {
  std::string label;
  std::vector<PlotPoint> points{};
  /// A fitted line, drawn in place of the one through the points.
  std::vector<PlotPoint> fit{};
};

struct Plot {
  std::string title;
  std::string subtitle{};
  std::string x_label;
  std::string y_label;
  bool x_is_log = false;
  std::vector<PlotLine> lines{};
  /// A level to mark, such as the loss at chance.
  double level = no_value;
  std::string level_label{};
  bool y_is_log = true;
  /// What the legend calls a point that has no value.
  std::string gap_label = "missing or 0";
};

/// One SVG element, which stands alone or inside HTML: panels, two abreast. Those of one
/// quantity share their axes. Lines differ in marker as well as colour.
std::string grid_svg(const std::vector<Plot>& plots);
inline std::string plot_svg(const Plot& plot) { return grid_svg({plot}); }

/// Text for HTML or XML, in an element or an attribute.
std::string escaped(std::string_view text);

/// Maps values to pixels, with room for all that it was given.
class Axis {
 public:
  /// Values with no place on the axis are ignored. `start` and `end` are in pixels.
  Axis(const std::vector<double>& values, bool is_log, double start, double end,
       double least_linear_span = 2);

  [[nodiscard]] bool can_show(double value) const;
  [[nodiscard]] double pixel(double value) const;
  /// Round values, at most about nine.
  [[nodiscard]] std::vector<double> ticks() const;

 private:
  [[nodiscard]] double scaled(double value) const;

  bool is_log_;
  double least_step_;
  double start_;
  double end_;
  double low_ = 0;
  double high_ = 1;
};

}  // namespace deepnorm
