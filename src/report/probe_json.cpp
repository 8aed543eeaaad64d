#include "deepnorm/growth.hpp"
#include "experiment/ladder.hpp"
#include "formats/model_json.hpp"
#include "report/probe_report.hpp"
#include "report/settings_json.hpp"

namespace deepnorm {
namespace {

Json interval_json(const std::optional<Interval>& interval) {
  return interval ? Json(std::vector{interval->low, interval->high}) : Json();
}

Json point_json(const Point& point, bool is_shard) {
  std::vector<std::int64_t> indices;
  std::vector<double> rates;
  std::vector<double> ratios;
  for (std::int64_t index = 0; index < std::ssize(point.trials); ++index) {
    if (!point.trials[index]) continue;
    indices.push_back(index);
    rates.push_back(point.trials[index]->rate);
    ratios.push_back(point.trials[index]->bound_ratio);
  }
  Json json = depths_json(point.model);
  json["rate"] = is_shard ? Json() : Json(point.rate());
  json["rate_ci"] = is_shard ? Json() : interval_json(point.rate_interval());
  json["trials"] = rates;
  json["bound_ratio"] = is_shard ? Json() : Json(point.bound_ratio());
  json["sublayers"] = point.model.sublayers();
  json["in_fit"] = point.in_fit;
  if (is_shard) {
    json["trial_indices"] = indices;
    json["trial_bound_ratios"] = ratios;
  }
  return json;
}

Json series_json(const ProbeResult& result, const Series& series) {
  Json::Array points;
  for (const Point& point : series.points) {
    if (result.shard || point.complete()) {
      points.push_back(point_json(point, result.shard.has_value()));
    }
  }
  Json json = Json::object({{"scheme", series.recipe.scheme.name}, {"points", points}});
  if (!result.is_verification) return json;
  const Judgement judgement = series.judgement.value_or(Judgement{});
  json["slope"] = judgement.slope;
  json["slope_ci"] = interval_json(judgement.slope_interval);
  json["verdict"] = series.judgement ? Json(name_of(judgement.verdict)) : Json();
  json["predicted_slope"] = predicted_slope(result, series);
  json["note"] = judgement.note.empty() ? Json() : Json(judgement.note);
  return json;
}

}  // namespace

std::optional<double> predicted_slope(const ProbeResult& result, const Series& series) {
  const Simulation& simulation = result.settings.simulation;
  const Growth growth = predict_growth(simulation.model, series.recipe, simulation.optimizer);
  return growth.slope ? std::optional((*growth.slope)[simulation.trained]) : std::nullopt;
}

Json probe_json(const ProbeResult& result) {
  Json json = result_json(result.is_verification ? "verify" : "measure", result.settings.simulation,
                          result.precision, result.backend, result.partial);
  Json& settings = json["settings"];
  settings["depths"] = result.settings.depths;
  settings["lr"] = result.settings.learning_rate;
  settings["trials"] = result.settings.trials;
  json["shard"] =
      result.shard ? Json::object({{"index", result.shard->index}, {"count", result.shard->count}})
                   : Json();
  Json::Array all;
  for (const Series& series : result.series) all.push_back(series_json(result, series));
  json["results"] = all;
  return json;
}

ProbeSettings read_probe_settings(const JsonField& settings) {
  ProbeSettings read{.simulation = read_simulation(settings),
                     .trials = settings["trials"].whole(1, max_trials)};
  for (const JsonField& depth : settings["depths"].items()) {
    read.depths.push_back(depth.whole(1, max_layers));
  }
  if (const auto rate = settings.optional("lr")) read.learning_rate = rate->number();
  return read;
}

}  // namespace deepnorm
