#include <fmt/format.h>

#include <map>

#include "experiment/diagnosis.hpp"
#include "formats/table.hpp"
#include "report/training_report.hpp"

namespace deepnorm {

std::string training_csv(const TrainingResult& result) {
  std::map<std::pair<Side, std::int64_t>, std::size_t> columns;
  for (const TrainingRun& run : result.runs) {
    for (const Station& station : run.stations) columns[{station.side, station.sublayer}] = 0;
  }
  constexpr std::size_t update_column = 5;
  Row header{"scheme", "diagnosis", "partial", "step", "loss", "update"};
  for (auto& [station, column] : columns) {
    column = header.size();
    header.push_back(fmt::format("norm_input_rms_{}_{}", name_of(station.first), station.second));
    header.push_back(fmt::format("gradient_norm_{}_{}", name_of(station.first), station.second));
  }
  std::string text = csv_text({header});
  for (const TrainingRun& run : result.runs) {
    auto snapshot = run.snapshots.begin();
    for (std::int64_t step = 1; step <= std::ssize(run.losses); ++step) {
      Row row{csv_label(run.recipe.scheme.name), run.diagnosis ? name_of(*run.diagnosis) : "",
              run.diagnosis ? "false" : "true", std::to_string(step),
              csv_number(run.losses[step - 1])};
      row.resize(header.size());
      if (snapshot != run.snapshots.end() && snapshot->step == step) {
        row[update_column] = csv_number(snapshot->update);
        for (std::size_t i = 0; i < run.stations.size(); ++i) {
          const std::size_t column = columns.at({run.stations[i].side, run.stations[i].sublayer});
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

}  // namespace deepnorm
