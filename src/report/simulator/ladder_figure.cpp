#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/depths.hpp"
#include "report/simulator/figure.hpp"
#include "report/simulator/reports.hpp"

namespace deepnorm {
namespace {

Interval interval_at(const JsonField& parent, std::string_view key) {
  const std::vector<JsonField> ends = items_at(parent, key);
  if (ends.size() != 2) return {no_value, no_value};
  return {ends[0].number_or_nan(), ends[1].number_or_nan()};
}

std::string interval_cell(const Interval& interval) {
  if (std::isnan(interval.low)) return "-";
  return cell_text(interval.low) + " to " + cell_text(interval.high);
}

struct Rung {
  /// Its place on the axis, and in the fit.
  double x = 1;
  double size = 1;
  double rate = 0;
  double trials = 1;
};

/// The fit is in sublayers, and the axis in layers. The line passes through the trials' centre.
std::vector<PlotPoint> fitted_line(const std::vector<Rung>& rungs, double slope) {
  double offsets = 0;
  double trials = 0;
  for (const Rung& rung : rungs) {
    offsets += rung.trials * (std::log(rung.rate) - slope * std::log(rung.size));
    trials += rung.trials;
  }
  std::vector<PlotPoint> line;
  line.reserve(rungs.size());
  for (const Rung& rung : rungs) {
    line.push_back({.x = rung.x, .y = std::exp(offsets / trials + slope * std::log(rung.size))});
  }
  return line;
}

/// With no trials.
std::vector<Point> sizes_in(const JsonField& result, const Simulation* simulation) {
  std::vector<Point> sizes;
  for (const JsonField& point : items_at(result, "points")) {
    const Model model = simulation != nullptr
                            ? read_depths(point, simulation->model)
                            : Model::decoder_only(point["layers"].whole(1, max_layers));
    const std::int64_t width = point.whole_at("width", 1, max_ffn).value_or(0);
    sizes.push_back({model, {}, point.boolean_or("in_fit", true), width});
  }
  return sizes;
}

/// Without a simulation, the rates are from elsewhere.
Figure rates_figure(const JsonField& document, const Simulation* simulation,
                    const std::string& title, const std::string& subtitle) {
  const bool has_two_stacks = simulation != nullptr && simulation->model.arch() == Arch::encdec;
  const std::vector<JsonField> results = document["results"].items();
  const std::string axis =
      results.empty() ? "depth" : axis_text(sizes_in(results.front(), simulation));
  const bool has_widths = axis != "depth";
  const std::string layers = has_two_stacks ? "layers in the deeper stack" : "layers";
  Plot plot{.title = "How far one step moves the output",
            .subtitle = subtitle,
            .x_label = axis == "width" ? axis : layers + (has_widths ? " times width" : ""),
            .y_label = "update per unit of learning rate",
            .x_is_log = true};
  Figure figure{.title = document["command"].text() + ": " + title};
  std::vector<Row> verdicts{{"scheme", "slope", "95% interval", "predicted", "verdict"}};
  std::vector<Row> rates{
      {"scheme", size_heading(has_widths), "update", "95% interval", "token similarity"}};
  std::vector<Row> kinds{{"scheme", "kind", "slope", "lr multiplier", "verdict"}};
  for (const JsonField& result : results) {
    std::string name = result["scheme"].text();
    if (simulation != nullptr) name = scheme_label(*simulation, plot.lines.size(), name);
    PlotLine& line = plot.lines.emplace_back(PlotLine{.label = name});
    std::vector<Rung> fitted;
    const std::vector<Point> sizes = sizes_in(result, simulation);
    for (const JsonField& point : items_at(result, "points")) {
      const Point& own = sizes[line.points.size()];
      const auto x = static_cast<double>((axis == "width" ? 1 : own.model.depth()) *
                                         (has_widths ? own.width : 1));
      const double rate = number_at(point, "rate");
      const Interval interval = interval_at(point, "rate_ci");
      line.points.push_back({x, rate, interval.low, interval.high});
      rates.push_back({name, size_text(own.model, own.width, has_widths), cell_text(rate),
                       interval_cell(interval), cell_text(number_at(point, "token_similarity"))});
      const auto trials =
          static_cast<double>(std::max<std::size_t>(1, items_at(point, "trials").size()));
      if (rate > 0 && own.in_fit) fitted.push_back({x, own.size(), rate, trials});
    }
    for (const JsonField& kind : items_at(result, "kinds")) {
      kinds.push_back({name, kind["name"].text(), cell_text(number_at(kind, "slope")),
                       cell_text(number_at(kind, "lr_multiplier")), kind.text_or("verdict", "-")});
    }
    if (const auto note = result.optional("note"))
      figure.notes.push_back(name + ": " + note->text());
    const std::optional<JsonField> verdict = result.optional("verdict");
    if (!verdict) continue;
    if (verdicts.size() == 1)
      figure.answer = verdict->text() + ": " +
                      verdict_text(result["scheme"].text(), verdict->choice<Verdict>(), sizes);
    const double slope = number_at(result, "slope");
    if (!std::isnan(slope)) line.fit = fitted_line(fitted, slope);
    line.label +=
        fmt::format(": {}{}", std::isnan(slope) ? "" : fmt::format("fitted slope {:+.2f}, ", slope),
                    verdict->text());
    verdicts.push_back({name, cell_text(slope), interval_cell(interval_at(result, "slope_ci")),
                        cell_text(number_at(result, "predicted_slope")), verdict->text()});
  }
  figure.plots = {plot};
  if (verdicts.size() > 1) {
    figure.tables.push_back(verdicts);
    figure.notes.push_back(
        fmt::format("The update is rms(output change) / lr, and goes as ({})^slope. A slope under "
                    "{} is level, and gets the verdict bounded.",
                    axis, slope_threshold));
  }
  figure.tables.push_back(rates);
  if (kinds.size() > 1) figure.tables.push_back(kinds);
  return figure;
}

}  // namespace

Figure ladder_figure(const JsonField& document, const ProbeSettings& settings) {
  const Simulation& simulation = settings.simulation;
  const std::string title = title_of(simulation.model);
  Figure figure = rates_figure(
      document, &simulation, title,
      fmt::format("{}{}; {}{}", title.substr(0, title.find(',')),
                  settings.widths.empty() ? fmt::format(", width {}", simulation.shape.width) : "",
                  step_text(simulation), settings.trials > 1 ? "; 95% intervals" : ""));
  figure.notes.push_back(
      fmt::format("This covers only the first step of {}.", step_text(simulation)));
  return figure;
}

Figure outside_figure(const JsonField& document) {
  Figure figure =
      rates_figure(document, nullptr, "updates of your own model", document["about"].text());
  figure.settings = {{"source", document["source"].text()},
                     {"version", document["version"].text()}};
  return figure;
}

}  // namespace deepnorm
