#include "deepnorm/growth.hpp"
#include "formats/scheme_json.hpp"
#include "report/calculator/answer.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

Json multipliers_json(const std::vector<Multiplier>& lines, bool inverse = false) {
  Json json = Json::object();
  for (const Multiplier& line : lines) json[line.group] = inverse ? 1 / line.value : line.value;
  return json;
}

template <class Enum, std::size_t Size>
Json by_name(const EnumMap<Enum, double, Size>& values) {
  Json json;
  for (const Enum key : every<Enum>()) json[name_of(key)] = values[key];
  return json;
}

Json stack_json(const Answer& answer, Side side) {
  const Stack& stack = answer.model.stack(side);
  const StackConstants& own = answer.constants[side];
  Json json = {{"sublayers", own.sublayers},
               {"alpha", own.alpha},
               {"beta", own.beta()},
               {"bound", own.bound},
               {"pattern", pattern_text(stack.pattern)},
               {"branch_multiplier", own.top().branch_multiplier},
               {"layer_power", own.gain_power_from_top},
               {"restoring_alpha", restoring_alpha(stack, own)},
               {"runs", runs_json(own)},
               {"gain_layer_number_power", by_name(own.gain_layer_number_power)}};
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
    json["mup"] =
        Json{{"branch_multiplier", form.top().branch_multiplier},
             {"lr_multiplier", multipliers_json(multipliers(form, answer.optimizer(), false))},
             {"norm_epsilon", form.norm_epsilon},
             {"adam_epsilon",
              row_of(answer.optimizer()).has_epsilon ? by_name(form.adam_epsilon) : Json()}};
  }
  return json;
}

}  // namespace

std::vector<Multiplier> multipliers(const StackConstants& constants, Optimizer optimizer,
                                    bool with_fused) {
  const PerGroup<double>& rate = constants.lr_multiplier[optimizer];
  std::vector<Multiplier> lines{
      {"matrices", "value, output and feed-forward weights; value, up and gate biases",
       rate[Group::matrices]},
      {"query_key", "query and key weights and biases", rate[Group::query_key]},
      {"fused_qkv", "one tensor for query, key and value: the smaller of the two above",
       std::min(rate[Group::matrices], rate[Group::query_key])},
      {"last_bias", "output and down biases; the linear layers of a conv branch",
       rate[Group::last_bias]},
      {"norm", "norm gains and shifts", rate[Group::norm]},
  };
  if (rate[Group::inner_bias] != rate[Group::matrices]) {
    lines.front().tensors = "value, output and feed-forward weights";
    lines.push_back({"inner_bias", "value, up and gate biases", rate[Group::inner_bias]});
  }
  if (!with_fused) lines.erase(lines.begin() + 2);
  return lines;
}

Json calculator_json(const Model& model, const Recipe& recipe) {
  return {{"schema", json_schema},
          {"arch", name_of(model.arch())},
          {"scheme", recipe.scheme.name},
          {"N", layers_json(model, Side::encoder)},
          {"M", layers_json(model, Side::decoder)}};
}

Json answer_json(const Answer& answer) {
  Json json = calculator_json(answer.model, answer.recipe);
  Json gains = Json::object();
  for (const Side side : both_sides) {
    const bool present = answer.model.stacks[side].has_value();
    json[name_of(side)] = present ? stack_json(answer, side) : Json();
    gains[name_of(side)] = present ? by_name(answer.constants[side].gain) : Json();
  }
  json["init_gain"] = gains;
  const NormSites sites = answer.constants[answer.model.sides().back()].top().norm_sites;
  json["norm_placement"] = sites.sum ? "post" : "pre";
  json["inner_norm"] = sites.inner;
  json["norm_sites"] = site_names(sites);
  json["exact"] = answer.recipe.exact;
  json["optimizer"] = name_of(answer.optimizer());
  const Growth growth = predict_growth(answer.model, answer.recipe, answer.optimizer());
  json["growth"] = growth.slope ? by_name(*growth.slope) : Json();
  json["base_layers"] = answer.recipe.base ? depths_json(*answer.recipe.base) : Json();
  return json;
}

}  // namespace deepnorm
