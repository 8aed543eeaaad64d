#include <fmt/format.h>

#include <algorithm>

#include "experiment/task.hpp"
#include "report/simulator/figure.hpp"
#include "report/simulator/reports.hpp"

namespace deepnorm {
namespace {

/// A long run is drawn as the means of equal windows.
std::vector<PlotPoint> loss_points(const std::vector<JsonField>& losses) {
  constexpr std::size_t most_points = 600;
  const std::size_t window = losses.size() / (most_points + 1) + 1;
  std::vector<PlotPoint> points;
  for (std::size_t start = 0; start < losses.size(); start += window) {
    const std::size_t end = std::min(losses.size(), start + window);
    double sum = 0;
    for (std::size_t step = start; step < end; ++step) sum += losses[step].number_or_nan();
    points.push_back({.x = static_cast<double>(start + 1 + end) / 2,
                      .y = sum / static_cast<double>(end - start)});
  }
  return points;
}

double item_or_none(const std::vector<JsonField>& items, std::size_t index) {
  return index < items.size() ? items[index].number_or_nan() : no_value;
}

/// One snapshot of the series `key`, over the encoder's sublayers and then the decoder's.
std::vector<PlotPoint> layer_points(const JsonField& result, std::string_view key, bool last,
                                    const Model& model) {
  const std::vector<JsonField> snapshots = items_at(result, key);
  if (snapshots.empty()) return {};
  const JsonField& snapshot = last ? snapshots.back() : snapshots.front();
  const auto values = snapshot.is_null() ? std::vector<JsonField>{} : snapshot.items();
  const std::int64_t encoder =
      model.arch() == Arch::encdec ? model.stack(Side::encoder).sublayers() : 0;
  std::vector<PlotPoint> points;
  for (const JsonField& station : items_at(result, "recorded_sublayers")) {
    const bool is_decoder = station["stack"].choice<Side>() == Side::decoder;
    const double sublayer = station["sublayer"].number();
    points.push_back({.x = sublayer + (is_decoder ? static_cast<double>(encoder) : 0),
                      .y = item_or_none(values, points.size()),
                      .starts_piece = sublayer == 1});
  }
  return points;
}

}  // namespace

Figure training_figure(const JsonField& document, const TrainingSettings& settings) {
  const Model& model = settings.simulation.model;
  const std::string subtitle = fmt::format(
      "{}; {}, lr {:g}{}", title_of(model), step_text(settings.simulation), settings.learning_rate,
      settings.warmup > 0 ? fmt::format(", warm-up {}", settings.warmup) : "");
  const std::string along = model.arch() != Arch::encdec
                                ? "sublayer, from the input"
                                : fmt::format("sublayer: the encoder's {}, then the decoder's",
                                              model.stack(Side::encoder).sublayers());
  Figure figure{.title = "train: " + title_of(model), .notes = {task_note(settings, document)}};
  figure.plots = {{.title = "Loss",
                   .x_label = "step",
                   .y_label = "cross-entropy",
                   .level = yardstick_of(read_text_facts(document)).chance,
                   .level_label = settings.text ? "byte frequencies" : "chance"},
                  {.title = "How far the output has moved",
                   .x_label = "step",
                   .y_label = "rms(F - F0) on a fixed batch",
                   .x_is_log = true}};
  for (const auto& [what, axis] :
       {std::pair("Norm inputs", "rms of the norm's input"), {"Gradients", "gradient norm"}}) {
    for (const char* when : {"first", "last recorded"}) {
      figure.plots.push_back({fmt::format("{} at the {} step", what, when), "", along, axis});
    }
  }
  std::vector<Row> rows{{"scheme", "first update", "final loss", "diagnosis"}};
  for (const JsonField& result : document["results"].items()) {
    std::string diagnosis = result.text_or("diagnosis", "no diagnosis");
    if (const auto step = result.whole_at("diverged_at", 1, max_steps))
      diagnosis += fmt::format(" at step {}", *step);
    const std::string name =
        scheme_label(settings.simulation, rows.size() - 1, result["scheme"].text());
    rows.push_back({name, cell_text(number_at(result, "first_update")),
                    cell_text(number_at(result, "final_loss")), diagnosis});
    if (figure.answer.empty())
      figure.answer = fmt::format("{}: {} ends at a loss of {}, and chance is {}.", diagnosis, name,
                                  rows.back()[2], cell_text(figure.plots.front().level));
    std::vector<PlotPoint> updates;
    const std::vector<JsonField> moved = items_at(result, "update");
    for (const JsonField& step : items_at(result, "recorded_steps")) {
      updates.push_back({.x = step.number_or_nan(), .y = item_or_none(moved, updates.size())});
    }
    auto plot = figure.plots.begin();
    for (const std::vector<PlotPoint>& points :
         {loss_points(items_at(result, "loss")), updates,
          layer_points(result, "norm_input_rms", false, model),
          layer_points(result, "norm_input_rms", true, model),
          layer_points(result, "gradient_norm", false, model),
          layer_points(result, "gradient_norm", true, model)}) {
      (plot++)->lines.push_back(
          {.label = fmt::format("{}: {}", name, diagnosis), .points = points});
    }
  }
  for (Plot& plot : figure.plots) plot.subtitle = subtitle;
  figure.tables = {rows};
  return figure;
}

}  // namespace deepnorm
