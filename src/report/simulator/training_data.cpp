#include <fmt/format.h>

#include <map>

#include "deepnorm/error.hpp"
#include "experiment/task.hpp"
#include "report/simulator/reports.hpp"
#include "settings/settings.hpp"
#include "support/table.hpp"

namespace deepnorm {
namespace {

Json history_json(const TrainingHistory& history) {
  Json json{{"scheme", history.recipe.scheme.name},
            {"diagnosis", history.diagnosis ? Json(name_of(*history.diagnosis)) : Json()},
            {"final_loss", history.final_loss()},
            {"training_loss", history.training_loss()},
            {"first_update", history.first_update()},
            {"diverged_at", history.diverged_at},
            {"loss", history.losses},
            {"recorded_steps", json_list(history.snapshots, &Snapshot::step)},
            {"update", json_list(history.snapshots, &Snapshot::update)}};
  json["recorded_sublayers"] = json_list(history.stations, [](const Station& s) {
    return Json{{"stack", name_of(s.side)}, {"sublayer", s.sublayer}};
  });
  json["norm_input_rms"] = json_list(history.snapshots, &Snapshot::norm_inputs);
  json["gradient_norm"] = json_list(history.snapshots, &Snapshot::gradient_norms);
  return json;
}

/// One row for each step. The snapshots' columns are empty in the steps between them.
std::string training_csv(const TrainingResult& result) {
  std::map<std::pair<Side, std::int64_t>, std::size_t> columns;
  for (const TrainingHistory& history : result.histories) {
    for (const Station& station : history.stations) columns[{station.side, station.sublayer}] = 0;
  }
  constexpr std::size_t update_column = 5;
  Row header{"scheme", "diagnosis", "partial", "step", "loss", "update"};
  for (auto& [station, column] : columns) {
    column = header.size();
    header.push_back(fmt::format("norm_input_rms_{}_{}", name_of(station.first), station.second));
    header.push_back(fmt::format("gradient_norm_{}_{}", name_of(station.first), station.second));
  }
  std::string text = csv_text({header});
  for (const TrainingHistory& history : result.histories) {
    auto snapshot = history.snapshots.begin();
    for (std::int64_t step = 1; step <= std::ssize(history.losses); ++step) {
      Row row{csv_label(history.recipe.scheme.name),
              history.diagnosis ? name_of(*history.diagnosis) : "",
              history.diagnosis ? "false" : "true", std::to_string(step),
              csv_number(history.losses[step - 1])};
      row.resize(header.size());
      if (snapshot != history.snapshots.end() && snapshot->step == step) {
        row[update_column] = csv_number(snapshot->update);
        for (std::size_t i = 0; i < history.stations.size(); ++i) {
          const std::size_t column =
              columns.at({history.stations[i].side, history.stations[i].sublayer});
          row[column] = csv_number(snapshot->norm_inputs[i]);
          row[column + 1] = csv_number(snapshot->gradient_norms[i]);
        }
        ++snapshot;
      }
      text += csv_text({row});
    }
  }
  return text;
}

}  // namespace

void add_task_json(const std::optional<TextFacts>& text, Json& result) {
  result["chance_loss"] = yardstick_of(text).chance;
  if (!text) return;
  result["text"] = {{"bytes", text->bytes},
                    {"training_bytes", text->training_bytes},
                    {"fingerprint", text->fingerprint},
                    {"pair_loss", text->pair_loss},
                    {"entropy", text->entropy}};
}

std::optional<TextFacts> read_text_facts(const JsonField& result) {
  const std::optional<JsonField> text = result.optional("text");
  if (!text) return std::nullopt;
  return TextFacts{(*text)["bytes"].whole(1, INT64_MAX / 2),
                   (*text)["training_bytes"].whole(1, INT64_MAX / 2),
                   (*text)["fingerprint"].text(),
                   result["chance_loss"].number(),
                   (*text)["pair_loss"].number(),
                   (*text)["entropy"].number()};
}

Report report(const TrainingResult& result) {
  if (result.histories.empty()) throw InputError("the result is empty. Give one from train.");
  TrainingSettings settings = result.settings;
  Execution execution{result.backend.kind, result.precision};
  Json json = result_json("train", training_settings(settings, execution).save(), result.backend,
                          result.partial);
  add_task_json(result.text, json);
  for (const TrainingHistory& history : result.histories)
    json["results"].push_back(history_json(history));
  Report made =
      Draft{training_text(result), json, result.partial ? Status::interrupted : Status::done}
          .finish();
  made.csv = [result] { return training_csv(result); };
  return made;
}

}  // namespace deepnorm
