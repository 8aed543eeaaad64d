#include "report/settings_json.hpp"

#include "backend/engine.hpp"
#include "deepnorm/error.hpp"
#include "deepnorm/version.hpp"
#include "formats/model_json.hpp"
#include "formats/scheme_json.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

Json fixed_json(const PerSide<std::optional<double>>& values) {
  return Json::object({{"encoder", values[Side::encoder]}, {"decoder", values[Side::decoder]}});
}

Json base_json(const Recipe& recipe) { return recipe.base ? depths_json(*recipe.base) : Json(); }

/// A scheme from a file is saved whole, so that the result does not depend on that file.
Json recipe_json(const Recipe& recipe) {
  return Json::object(
      {{"scheme", recipe.scheme.name},
       {"definition", is_built_in(recipe.scheme) ? Json() : scheme_json(recipe.scheme)},
       {"exact", recipe.exact},
       {"alpha", fixed_json(recipe.alpha)},
       {"beta", fixed_json(recipe.beta)},
       {"base_layers", base_json(recipe)}});
}

Recipe read_saved_recipe(const JsonField& field, const Model& model) {
  const std::string name = field["scheme"].text();
  const std::optional<JsonField> definition = field.optional("definition");
  Recipe recipe{.scheme = definition ? read_scheme(*definition, name) : scheme_named(name),
                .exact = field["exact"].boolean()};
  for (const Side side : both_sides) {
    if (const auto alpha = field["alpha"].optional(name_of(side))) {
      recipe.alpha[side] = alpha->number();
    }
    if (const auto beta = field["beta"].optional(name_of(side))) recipe.beta[side] = beta->number();
  }
  if (const auto base = field.optional("base_layers")) recipe.base = read_depths(*base, model);
  return recipe;
}

Json simulation_json(const Simulation& s) {
  Json json = Json::object({{"arch", name_of(s.model.arch())},
                            {"N", layers_json(s.model, Side::encoder)},
                            {"M", layers_json(s.model, Side::decoder)}});
  for (const Side side : both_sides) {
    json[name_of(side) + "_pattern"] =
        s.model.stacks[side] ? Json(pattern_text(s.model.stack(side).pattern)) : Json();
  }
  std::vector<std::string> names;
  Json::Array recipes;
  for (const Recipe& recipe : s.recipes) {
    names.push_back(recipe.scheme.name);
    recipes.push_back(recipe_json(recipe));
  }
  json["scheme"] = names.front();
  json["compare"] = std::vector(names.begin() + 1, names.end());
  json["exact"] = s.recipes.front().exact;
  json["base_layers"] = base_json(s.recipes.front());
  json["recipes"] = recipes;
  json["width"] = s.shape.width;
  json["ffn"] = s.shape.ffn;
  json["heads"] = s.shape.heads;
  json["activation"] = name_of(s.shape.activation);
  json["norm"] = name_of(s.shape.norm);
  json["batch"] = s.batch;
  json["seq"] = s.sequence_length;
  json["optimizer"] = name_of(s.optimizer);
  json["train"] = name_of(s.trained);
  json["seed"] = s.seed;
  json["caveats"] = s.caveats;
  return json;
}

}  // namespace

Json result_json(const std::string& command, const Simulation& simulation, Precision precision,
                 const BackendUsed& backend, bool partial) {
  Json settings = simulation_json(simulation);
  settings["backend"] = name_of(backend.kind);
  settings["precision"] = name_of(precision);
  return Json::object({{"schema", json_schema},
                       {"command", command},
                       {"version", version},
                       {"settings", settings},
                       {"backend", Json::object({{"name", name_of(backend.kind)},
                                                 {"target", join(backend.targets, ", ")},
                                                 {"targets", backend.targets},
                                                 {"threads", backend.threads}})},
                       {"partial", partial}});
}

std::string saved_command(const JsonField& document) {
  if (!document.is_object() || !document.optional("command") || !document.optional("results")) {
    throw InputError(document.place() +
                     " is no saved result. Save one with deepnorm-sim measure, verify or train, "
                     "and --json.");
  }
  require_known_schema(document["schema"]);
  std::string command = document["command"].text();
  if (command != "measure" && command != "verify" && command != "train") {
    document["command"].refuse("measure, verify or train");
  }
  return command;
}

Simulation read_simulation(const JsonField& settings) {
  Simulation s;
  for (const Side side : both_sides) {
    if (const auto pattern = settings.optional(name_of(side) + "_pattern")) {
      s.model.stacks[side] = Stack{parse_pattern(pattern->text())};
    }
  }
  s.model = read_depths(settings, s.model);
  s.model.validate();
  s.recipes.clear();
  for (const JsonField& recipe : settings["recipes"].items()) {
    s.recipes.push_back(read_saved_recipe(recipe, s.model));
  }
  if (s.recipes.empty()) settings["recipes"].refuse("at least one scheme");
  s.shape = {settings["width"].whole(1, max_width), settings["ffn"].whole(1, max_ffn),
             settings["heads"].whole(1, max_width), settings["activation"].choice<Activation>(),
             settings["norm"].choice<Norm>()};
  s.batch = settings["batch"].whole(1, max_tokens);
  s.sequence_length = settings["seq"].whole(1, max_sequence_length);
  s.optimizer = settings["optimizer"].choice<Optimizer>();
  s.trained = settings["train"].choice<Trained>();
  s.seed = settings["seed"].unsigned_whole();
  if (const auto caveats = settings.optional("caveats")) {
    for (const JsonField& caveat : caveats->items()) s.caveats.push_back(caveat.text());
  }
  return s;
}

BackendUsed read_backend(const JsonField& backend) {
  BackendUsed used{.kind = backend["name"].choice<BackendKind>(),
                   .threads = static_cast<int>(backend["threads"].whole(1, max_threads))};
  for (const JsonField& target : backend["targets"].items()) used.targets.push_back(target.text());
  return used;
}

}  // namespace deepnorm
