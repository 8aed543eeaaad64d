#include "experiment/ladder.hpp"
#include "formats/table.hpp"
#include "report/probe_report.hpp"

namespace deepnorm {
namespace {

void add_interval(Row& row, const std::optional<Interval>& interval) {
  row.push_back(interval ? csv_number(interval->low) : "");
  row.push_back(interval ? csv_number(interval->high) : "");
}

}  // namespace

std::string probe_csv(const ProbeResult& result) {
  std::vector<Row> rows{{"scheme", "N", "M", "sublayers", "trials", "rate", "rate_low", "rate_high",
                         "bound_ratio", "slope", "slope_low", "slope_high", "verdict", "partial"}};
  for (const Series& series : result.series) {
    const Judgement judgement = series.judgement.value_or(Judgement{});
    for (const Point& point : series.points) {
      if (!point.complete()) continue;
      Row& row = rows.emplace_back(Row{csv_label(series.recipe.scheme.name)});
      for (const auto& stack : point.model.stacks.values) {
        row.push_back(stack ? std::to_string(stack->layers) : "");
      }
      row.insert(row.end(), {std::to_string(point.model.sublayers()),
                             std::to_string(point.trials.size()), csv_number(point.rate())});
      add_interval(row, point.rate_interval());
      for (const auto& value : {point.bound_ratio(), judgement.slope}) {
        row.push_back(value ? csv_number(*value) : "");
      }
      add_interval(row, judgement.slope_interval);
      row.push_back(series.judgement ? name_of(judgement.verdict) : "");
      row.emplace_back(result.partial ? "true" : "false");
    }
  }
  return csv_text(rows);
}

}  // namespace deepnorm
