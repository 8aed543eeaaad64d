#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "experiment/training_run.hpp"
#include "report/simulator/figure.hpp"
#include "report/simulator/reports.hpp"

namespace deepnorm {
namespace {

/// The bars span the trials. A loss far above chance would leave no room for those that matter.
std::vector<PlotPoint> curve_of(const JsonField& point, double ceiling) {
  std::vector<PlotPoint> curve;
  for (const JsonField& rate : point["lrs"].items()) curve.push_back({.x = rate.number()});
  const std::vector<JsonField> means = items_at(point, "final_losses");
  for (std::size_t i = 0; i < std::min(curve.size(), means.size()); ++i) {
    if (means[i].number_or_nan() <= ceiling) curve[i].y = means[i].number();
  }
  for (const JsonField& outcome : items_at(point, "runs")) {
    const double loss = std::min(number_at(outcome, "final_loss"), ceiling);
    for (PlotPoint& own : curve) {
      if (own.x != outcome["lr"].number() || std::isnan(own.y)) continue;
      own.low = std::fmin(own.low, loss);
      own.high = std::fmax(own.high, loss);
    }
  }
  return curve;
}

std::string saved_rate(const JsonField& point, const std::string& key) {
  const std::optional<double> rate = point.number_at(key + "_lr");
  if (!rate) return "none";
  return fmt::format("{:g}{}", *rate,
                     point.boolean_or(key + "_at_edge", false) ? ", at the grid's edge" : "");
}

}  // namespace

Figure sweep_figure(const JsonField& document, const SweepSettings& settings) {
  const TrainingSettings& training = settings.training;
  const Simulation& simulation = training.simulation;
  const std::string title = title_of(simulation.model);
  const std::string arch = title.substr(0, title.find(','));
  const Yardstick yardstick = yardstick_of(read_text_facts(document));
  const double chance = yardstick.chance;
  const bool has_widths = !settings.widths.empty();
  const std::string subtitle = fmt::format(
      "{}{}; {}", arch, has_widths ? "" : fmt::format(", width {}", simulation.shape.width),
      schedule_text(training));
  Figure figure{
      .title = "sweep: " + arch, .notes = {task_note(training, document)}, .is_grid = true};
  if (settings.trials > 1)
    figure.notes.emplace_back("Each point is the mean of its trials, and its bar spans them.");
  std::vector<std::string> best;
  std::vector<Row> rows{
      {"scheme", size_heading(has_widths), "best lr", "its loss", "highest workable lr"}};
  for (const JsonField& result : document["results"].items()) {
    const std::string name = scheme_label(simulation, figure.plots.size(), result["scheme"].text());
    Plot& plot =
        figure.plots.emplace_back(Plot{.title = name,
                                       .subtitle = subtitle,
                                       .x_label = "learning rate",
                                       .y_label = training.text ? "held-out loss" : "final loss",
                                       .x_is_log = true,
                                       .level = chance,
                                       .level_label = training.text ? "byte frequencies" : "chance",
                                       .y_is_log = !training.text,
                                       .gap_label = "off the top"});
    for (const JsonField& point : items_at(result, "points")) {
      const Model model = read_depths(point, simulation.model);
      const std::int64_t width = point.whole_at("width", 1, max_ffn).value_or(0);
      const std::string size =
          layers_text(model) + (has_widths ? fmt::format(", width {}", width) : "");
      if (figure.plots.size() == 1) best.push_back(size + ": " + saved_rate(point, "best"));
      plot.lines.push_back({size + ": best lr " + saved_rate(point, "best"),
                            curve_of(point, std::max(1.25 * chance, chance + 0.5))});
      rows.push_back(
          {name, size_text(model, width, has_widths), saved_rate(point, "best"),
           cell_text(number_at(point, "best_loss")),
           can_show_stall(training, yardstick) ? saved_rate(point, "highest") : "not known"});
    }
  }
  if (figure.plots.empty()) document["results"].refuse("at least one scheme's result");
  figure.answer = fmt::format("The best learning rate of {}, at {}.", figure.plots.front().title,
                              join(best, "; at "));
  figure.tables = {rows};
  return figure;
}

}  // namespace deepnorm
