#include "report/simulator/figure.hpp"
#include "support/text.hpp"

namespace deepnorm {

Figure layers_figure(const JsonField& document) {
  Figure figure{.title = document["verdict"].text() + ": each layer in a rehearsal",
                .is_grid = true};
  for (const JsonField& finding : items_at(document, "findings"))
    figure.notes.push_back(finding["message"].text() + " Fix: " + finding["fix"].text());
  for (const JsonField& doubt : items_at(document, "doubts")) figure.notes.push_back(doubt.text());
  const std::vector<JsonField> layers = items_at(document, "layers");
  std::vector<Row>& table = figure.tables.emplace_back(1, Row{"layer"});
  for (const JsonField& layer : layers) table.push_back({printable(layer["name"].text())});
  const auto add = [&](const char* key, const char* title, const char* label, bool is_log) {
    PlotLine line{title};
    table.front().emplace_back(title);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      line.points.push_back({static_cast<double>(i + 1), number_at(layers[i], key)});
      table[i + 1].push_back(cell_text(line.points.back().y));
    }
    figure.plots.push_back({.title = title,
                            .x_label = "layer",
                            .y_label = label,
                            .lines = {line},
                            .y_is_log = is_log});
  };
  add("stream_rms", "The stream", "rms of the layer's output", true);
  add("gradient_rms", "The gradient", "rms over the layer's parameters", true);
  add("update_share", "The share of the update", "of the output's change in one step", false);
  add("attention_logits", "Attention logits", "standard deviation", true);
  add("token_similarity", "Token similarity", "mean cosine between two tokens", false);
  PlotLine losses{"The loss"};
  for (const JsonField& loss : items_at(document, "losses"))
    losses.points.push_back({static_cast<double>(losses.points.size()), loss.number_or_nan()});
  figure.plots.push_back({.title = "The loss",
                          .x_label = "step",
                          .y_label = "on the example",
                          .lines = {losses},
                          .y_is_log = false});
  return figure;
}

}  // namespace deepnorm
