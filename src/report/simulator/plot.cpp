#include "report/simulator/plot.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "support/text.hpp"

namespace deepnorm {
namespace {

constexpr double canvas_width = 640;
constexpr double plot_left = 68;
constexpr double plot_right = 620;
constexpr double plot_top = 54;
constexpr double plot_bottom = 340;
constexpr double legend_top = 402;
constexpr double legend_pitch = 19;

/// Okabe and Ito's colours, without the yellow, which is faint on white. Their number is prime to
/// that of the markers, so 35 lines all differ.
constexpr std::array colours{"#0072B2", "#D55E00", "#009E73", "#CC79A7",
                             "#E69F00", "#56B4E9", "#000000"};
constexpr std::array markers{"m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0z", "m-3.5-3.5h7v7h-7z",
                             "m0-5l4.5 8h-9z", "m0-5l5 5l-5 5l-5-5z", "m0 5l4.5-8h-9z"};

std::string text_at(double x, double y, std::string_view attributes, std::string_view text) {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" {}>{}</text>\n", x, y, attributes,
                     escaped(text));
}

std::string stroke(std::string_view path, std::string_view colour, std::string_view more = "") {
  if (path.empty()) return {};
  return fmt::format("<path d=\"{}\" fill=\"none\" stroke=\"{}\" {}/>\n", path, colour, more);
}

std::string marker_at(std::size_t line, double x, double y) {
  return fmt::format("<path d=\"M{:.1f} {:.1f}{}\" fill=\"{}\"/>\n", x, y,
                     markers[line % markers.size()], colours[line % colours.size()]);
}

/// Keeps both ends of a long text: a legend's entry ends in its verdict.
std::string shortened(const std::string& text, std::size_t most) {
  if (text.size() <= most) return text;
  const auto character_start = [&](std::size_t at) {
    while (at > 0 && (static_cast<unsigned char>(text[at]) & 0xC0U) == 0x80) --at;
    return at;
  };
  return text.substr(0, character_start(most / 3)) + "..." +
         text.substr(character_start(text.size() - most * 2 / 3));
}

/// The least of 1, 2 and 5 times a power of ten that is not below `size`.
double round_step(double size) {
  const double decade = std::pow(10, std::floor(std::log10(size)));
  for (const double factor : {1, 2, 5}) {
    if (factor * decade >= size) return factor * decade;
  }
  return 10 * decade;
}

class Canvas {
 public:
  /// The axes have room for `all` the plots.
  Canvas(const Plot& plot, const std::vector<Plot>& all)
      : plot_(plot),
        x_(gather(all, {&PlotPoint::x}, false), plot.x_is_log, plot_left, plot_right),
        y_(gather(all, {&PlotPoint::y, &PlotPoint::low, &PlotPoint::high}, true), plot.y_is_log,
           plot_bottom, plot_top, 0.2) {}

  [[nodiscard]] std::string drawing() const {
    std::string svg = frame();
    for (std::size_t index = 0; index < plot_.lines.size(); ++index) svg += line(index);
    return svg;
  }

 private:
  [[nodiscard]] std::string frame() const {
    constexpr const char* grid = "#e4e4e4";
    std::string svg =
        text_at(plot_left, 22, R"(font-size="15" font-weight="bold")", plot_.title) +
        text_at(plot_left, 41, R"(font-size="11" fill="#555")", shortened(plot_.subtitle, 92));
    for (const double tick : x_.ticks()) {
      svg += stroke(fmt::format("M{:.1f} {}V{}", x_.pixel(tick), plot_top, plot_bottom), grid) +
             text_at(x_.pixel(tick), plot_bottom + 17, R"(text-anchor="middle")",
                     fmt::format("{:g}", tick));
    }
    for (const double tick : y_.ticks()) {
      svg += stroke(fmt::format("M{} {:.1f}H{}", plot_left, y_.pixel(tick), plot_right), grid) +
             text_at(plot_left - 6, y_.pixel(tick) + 4, R"(text-anchor="end")",
                     fmt::format("{:g}", tick));
    }
    svg +=
        stroke(fmt::format("M{} {}V{}H{}", plot_left, plot_top, plot_bottom, plot_right), "#444");
    svg += text_at((plot_left + plot_right) / 2, plot_bottom + 37, R"(text-anchor="middle")",
                   plot_.x_label);
    svg += text_at(-(plot_top + plot_bottom) / 2, 16,
                   R"svg(text-anchor="middle" transform="rotate(-90)")svg", plot_.y_label);
    if (!y_.can_show(plot_.level)) return svg;
    const double y = y_.pixel(plot_.level);
    return svg +
           stroke(fmt::format("M{} {:.1f}H{}", plot_left, y, plot_right), "#555",
                  R"(stroke-dasharray="2 3")") +
           text_at(plot_right, y + (plot_.x_is_log ? 14 : -5), R"(text-anchor="end" fill="#555")",
                   plot_.level_label);
  }

  [[nodiscard]] std::string line(std::size_t index) const {
    constexpr std::size_t most_markers = 12;
    const PlotLine& own = plot_.lines[index];
    const char* colour = colours[index % colours.size()];
    const char* width = R"(stroke-width="1.6" stroke-linejoin="round" stroke-linecap="round")";
    std::string svg = stroke(path_through(own.fit.empty() ? own.points : own.fit), colour, width);
    const std::size_t every = own.fit.empty() ? (own.points.size() - 1) / most_markers + 1 : 1;
    std::size_t hidden = 0;
    for (std::size_t i = 0; i < own.points.size(); ++i) {
      const PlotPoint& point = own.points[i];
      if (!shows(point)) {
        ++hidden;
        continue;
      }
      const double x = x_.pixel(point.x);
      if (y_.can_show(point.low) && y_.can_show(point.high)) {
        svg += stroke(fmt::format("M{0:.1f} {1:.1f}h8m-4 0V{2:.1f}m-4 0h8", x - 4,
                                  y_.pixel(point.low), y_.pixel(point.high)),
                      colour);
      }
      if ((i + index) % every == 0 || i == 0) svg += marker_at(index, x, y_.pixel(point.y));
    }
    const double y = legend_top + legend_pitch * static_cast<double>(index);
    const std::string caveat = own.points.empty() ? " (no values)"
                               : hidden > 0       ? fmt::format(" ({} {})", hidden, plot_.gap_label)
                                                  : "";
    return svg + stroke(fmt::format("M{} {}h28", plot_left, y - 4), colour, width) +
           marker_at(index, plot_left + 14, y - 4) +
           text_at(plot_left + 36, y, "", shortened(own.label + caveat, 78));
  }

  static std::vector<double> gather(const std::vector<Plot>& plots,
                                    std::initializer_list<double PlotPoint::*> members,
                                    bool with_levels) {
    std::vector<double> values;
    for (const Plot& plot : plots) {
      if (with_levels) values.push_back(plot.level);
      for (const PlotLine& line : plot.lines) {
        for (const auto member : members) {
          for (const PlotPoint& point : line.points) values.push_back(point.*member);
          for (const PlotPoint& point : line.fit) values.push_back(point.*member);
        }
      }
    }
    return values;
  }

  [[nodiscard]] bool shows(const PlotPoint& point) const {
    return x_.can_show(point.x) && y_.can_show(point.y);
  }

  [[nodiscard]] std::string path_through(const std::vector<PlotPoint>& points) const {
    std::string path;
    bool continues = false;
    for (const PlotPoint& point : points) {
      const bool joins = continues && !point.starts_piece;
      continues = shows(point);
      if (!continues) continue;
      // "h0" leaves a dot where a point stands alone between gaps.
      path += fmt::format("{}{:.1f} {:.1f}{}", joins ? 'L' : 'M', x_.pixel(point.x),
                          y_.pixel(point.y), joins ? "" : "h0");
    }
    return path;
  }

  const Plot& plot_;
  Axis x_;
  Axis y_;
};

}  // namespace

Axis::Axis(const std::vector<double>& values, bool is_log, double start, double end,
           double least_linear_span)
    : is_log_(is_log), least_step_(is_log ? 1 : least_linear_span / 2), start_(start), end_(end) {
  std::vector<double> shown;
  for (const double value : values) {
    if (can_show(value)) shown.push_back(scaled(value));
  }
  if (shown.empty()) return;
  low_ = std::ranges::min(shown);
  high_ = std::ranges::max(shown);
  // A narrow range would make noise look like growth.
  const double least_range = is_log ? 1 : least_linear_span;
  const double margin = std::max((least_range - (high_ - low_)) / 2, 0.04 * (high_ - low_));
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

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : printable(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return safe;
}

std::string grid_svg(const std::vector<Plot>& plots) {
  std::size_t lines = 0;
  for (const Plot& plot : plots) lines = std::max(lines, plot.lines.size());
  const double height = legend_top + legend_pitch * static_cast<double>(lines) - 4;
  const std::size_t rows = (plots.size() + 1) / 2;
  std::string svg = fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} "
      "{1}\" role=\"img\" font-family=\"Helvetica, Arial, sans-serif\" font-size=\"12\" "
      "fill=\"#222\">\n<title>{2}</title>\n<rect width=\"{0}\" height=\"{1}\" fill=\"#fff\"/>\n",
      plots.size() > 1 ? 2 * canvas_width : canvas_width, height * static_cast<double>(rows),
      escaped(join(plots, "; ", &Plot::title)));
  for (std::size_t i = 0; i < plots.size(); ++i) {
    std::vector<Plot> alike = plots;
    std::erase_if(alike, [&](const Plot& other) { return other.y_label != plots[i].y_label; });
    const std::string drawing = Canvas(plots[i], alike).drawing();
    const std::size_t row = i / 2;
    svg += i == 0 ? drawing
                  : fmt::format("<g transform=\"translate({} {})\">\n{}</g>\n",
                                canvas_width * static_cast<double>(i % 2),
                                height * static_cast<double>(row), drawing);
  }
  return svg + "</svg>\n";
}

}  // namespace deepnorm
