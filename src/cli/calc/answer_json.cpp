#include "cli/calc/answer.hpp"
#include "deepnorm/growth.hpp"
#include "formats/model_json.hpp"
#include "theory/names.hpp"

namespace deepnorm {
namespace {

Json multipliers_json(const std::vector<Multiplier>& lines, bool inverse = false) {
  Json json = Json::object();
  for (const Multiplier& line : lines) json[line.group] = inverse ? 1 / line.value : line.value;
  return json;
}

Json epsilon_json(const StackConstants& constants) {
  Json json = Json::object();
  for (const Group group : every<Group>()) json[name_of(group)] = constants.adam_epsilon[group];
  return json;
}

Json stack_json(const Answer& answer, Side side) {
  const Stack& stack = answer.model.stack(side);
  const StackConstants& own = answer.constants[side];
  Json json = Json::object({{"sublayers", own.sublayers},
                            {"alpha", own.alpha},
                            {"beta", own.beta()},
                            {"bound", own.bound},
                            {"pattern", pattern_text(stack.pattern)},
                            {"branch_multiplier", own.branch_multiplier},
                            {"layer_power", own.layer_power},
                            {"restoring_alpha", restoring_alpha(stack, own)}});
  if (answer.has_multipliers()) {
    const std::vector<Multiplier> lines = multipliers(own, answer.optimizer());
    json["lr_multiplier"] = multipliers_json(lines);
    json["weight_decay_multiplier"] = multipliers_json(lines, true);
  }
  if (answer.recipe.scheme.adam_epsilon != Rule{}) {
    json["adam_epsilon"] = own.adam_epsilon[Group::matrices];
  }
  if (answer.mup) {
    const StackConstants form = mup_form(stack, own);
    json["mup"] = Json::object(
        {{"branch_multiplier", form.branch_multiplier},
         {"lr_multiplier", multipliers_json(mup_multipliers(form, answer.optimizer()))},
         {"norm_epsilon", form.norm_epsilon},
         {"adam_epsilon", answer.optimizer() == Optimizer::sgd ? Json() : epsilon_json(form)}});
  }
  return json;
}

Json gains_json(const StackConstants& constants) {
  Json json = Json::object();
  for (const Role role : every<Role>()) json[name_of(role)] = constants.gain[role];
  return json;
}

Json growth_json(const Growth& growth) {
  if (!growth.slope) return nullptr;
  Json json = Json::object();
  for (const Trained trained : every<Trained>()) json[name_of(trained)] = (*growth.slope)[trained];
  return json;
}

}  // namespace

Json calculator_json(const Model& model, const Recipe& recipe) {
  return Json::object({{"schema", json_schema},
                       {"arch", name_of(model.arch())},
                       {"scheme", recipe.scheme.name},
                       {"N", layers_json(model, Side::encoder)},
                       {"M", layers_json(model, Side::decoder)}});
}

Json answer_json(const Answer& answer) {
  Json json = calculator_json(answer.model, answer.recipe);
  Json gains = Json::object();
  for (const Side side : both_sides) {
    const bool present = answer.model.stacks[side].has_value();
    json[name_of(side)] = present ? stack_json(answer, side) : Json();
    gains[name_of(side)] = present ? gains_json(answer.constants[side]) : Json();
  }
  json["init_gain"] = gains;
  json["norm_placement"] = name_of(answer.recipe.scheme.placement);
  json["inner_norm"] = answer.recipe.scheme.inner_norm;
  json["exact"] = answer.recipe.exact;
  json["optimizer"] = name_of(answer.optimizer());
  json["growth"] = growth_json(predict_growth(answer.model, answer.recipe, answer.optimizer()));
  json["base_layers"] = answer.recipe.base ? depths_json(*answer.recipe.base) : Json();
  return json;
}

}  // namespace deepnorm
