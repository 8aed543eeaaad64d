#include "experiment/diagnosis.hpp"
#include "report/settings_json.hpp"
#include "report/training_report.hpp"

namespace deepnorm {
namespace {

Json run_json(const TrainingRun& run) {
  Json::Array stations;
  for (const Station& station : run.stations) {
    stations.push_back(
        Json::object({{"stack", name_of(station.side)}, {"sublayer", station.sublayer}}));
  }
  Json::Array steps;
  Json::Array updates;
  Json::Array norm_inputs;
  Json::Array gradient_norms;
  for (const Snapshot& snapshot : run.snapshots) {
    steps.emplace_back(snapshot.step);
    updates.emplace_back(snapshot.update);
    norm_inputs.emplace_back(snapshot.norm_inputs);
    gradient_norms.emplace_back(snapshot.gradient_norms);
  }
  return Json::object({{"scheme", run.recipe.scheme.name},
                       {"diagnosis", run.diagnosis ? Json(name_of(*run.diagnosis)) : Json()},
                       {"final_loss", run.final_loss()},
                       {"first_update", run.first_update()},
                       {"diverged_at", run.diverged_at},
                       {"loss", run.losses},
                       {"recorded_steps", steps},
                       {"update", updates},
                       {"recorded_sublayers", stations},
                       {"norm_input_rms", norm_inputs},
                       {"gradient_norm", gradient_norms}});
}

}  // namespace

Json training_json(const TrainingResult& result) {
  Json json = result_json("train", result.settings.simulation, result.precision, result.backend,
                          result.partial);
  Json& settings = json["settings"];
  settings["lr"] = result.settings.learning_rate;
  settings["steps"] = result.settings.steps;
  settings["warmup"] = result.settings.warmup;
  json["chance_loss"] = chance_loss();
  Json::Array runs;
  for (const TrainingRun& run : result.runs) runs.push_back(run_json(run));
  json["results"] = runs;
  return json;
}

TrainingSettings read_training_settings(const JsonField& settings) {
  TrainingSettings read{Model{}};
  read.simulation = read_simulation(settings);
  read.learning_rate = settings["lr"].number();
  read.steps = settings["steps"].whole(1, max_steps);
  read.warmup = settings["warmup"].whole(0, max_steps);
  return read;
}

}  // namespace deepnorm
