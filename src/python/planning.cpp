// What deepnorm.torch's plans call. Each takes JSON that Python made of a model's tensors.

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "commands/calculator/handlers.hpp"
#include "formats/files.hpp"
#include "formats/scheme_json.hpp"
#include "planning/planner.hpp"
#include "python/modules.hpp"

namespace nb = nanobind;

namespace deepnorm {
namespace {

using Keywords = std::map<std::string, std::string>;

bool shows_absorbed(const Observation& base, const Recipe& recipe) {
  const Assessment audit = judge(base, {.target = AuditTarget{base.model.value(), recipe}});
  return audit.is_absorbed && audit.findings.empty();
}

Json plan_head(const TracedPlan& made) {
  const auto& [plan, model, recipe] = made;
  Json json = plan.is_relative
                  ? calculator_json(model, recipe)
                  : answer_json({model, recipe, derive(model, recipe), plan.optimizer});
  for (const Side side : model.sides())
    json[name_of(side)]["pattern"] = pattern_text(model.stack(side).pattern);
  // A relative plan claims no scheme's form, so the audit holds the model to the plainest.
  json["recipe"] = recipe_json(plan.is_relative ? Recipe{scheme_named("preln")} : recipe);
  json["command"] = "torch.plan";
  return json;
}

Report make_plan(const std::string& text, const Keywords& keywords, const std::string& optimizer,
                 const std::optional<std::string>& muon_scaling,
                 const std::array<std::optional<double>, 4>& runs) {
  Recipe recipe;
  std::optional<BaseInit> base_init;
  const Table init{{base_init_option(base_init, "")}};
  Arguments arguments({.name = "plan",
                       .summary = "",
                       .examples = {},
                       .flags = (recipe_settings(recipe, {}, Rates::used) + init).flags()},
                      {keywords}, {});
  init.read(arguments);
  PlanRequest request{
      .document = parse_json(text, "the observation"),
      .has_absorbed = shows_absorbed,
      .optimizer = parse_name<Optimizer>(optimizer, "optimizer"),
      .runs = checked_runs(runs, {"base_batch_tokens", "base_tokens", "batch_tokens", "tokens"})};
  if (const auto scheme = arguments.text("--scheme")) request.scheme = load_scheme(*scheme);
  if (muon_scaling) request.muon = parse_name<MuonScaling>(*muon_scaling, "muon_scaling");
  request.recipe_for = [&](const Model& model) {
    recipe_settings(recipe, model, Rates::used).read(arguments);
    return recipe;
  };
  TracedPlan made = plan_traced(request);
  ModelPlan& plan = made.plan;
  if (base_init.value_or(BaseInit{}) != BaseInit{} && !plan.is_relative) {
    arguments.say("note",
                  "base_init names what your own code draws. The plan replaces those values, so "
                  "its numbers are the same without it.");
  }
  if (plan.is_relative) {
    for (const std::string& warning : plan.warnings) arguments.say("warning", warning);
  } else {
    plan.warnings = warn_about(arguments, made.model, made.recipe, plan.warnings);
  }
  Json json = plan_head(made);
  json.update(model_plan_json(plan));
  Report report = Draft{model_plan_text(plan), std::move(json)}.finish();
  report.messages = arguments.send_messages();
  return report;
}

/// Checks a saved plan. The report has each value in one form.
std::pair<SavedPlan, Report> load_plan(const JsonField& document) {
  SavedPlan saved(document);
  Json json;
  for (const auto& [key, value] : document.members()) {
    if (key != "tensors" && key != "groups") json[key] = Json::parse(value.line());
  }
  json.update(model_plan_json(saved.plan));
  Report report = Draft{model_plan_text(saved.plan), std::move(json)}.finish();
  return {std::move(saved), std::move(report)};
}

/// Throws unless the plan may be applied. Its JSON has the factors for the tensors that it
/// rescales.
Report check_apply(const SavedPlan& saved, const std::string& values, bool may_redraw,
                   bool has_stepped) {
  const ModelPlan& plan = saved.plan;
  const JsonField document = parse_json(values, "the values");
  std::vector<Look> looks;
  for (const JsonField& field : document["tensors"].items()) looks.push_back(read_look(field));
  std::vector<std::pair<std::string, Look>> buffers;
  for (const auto& [name, field] : document["buffers"].members())
    buffers.emplace_back(name, read_look(field));
  require_initialized(plan, looks, buffers);
  if (!may_redraw) require_fresh(plan, looks, has_stepped);
  Json factors = Json::object();
  std::map<std::string, Moments> moments;
  for (std::size_t i = 0; i < looks.size(); ++i) {
    const ParameterPlan& tensor = plan.tensors.at(i);
    const double own = (moments[tensor.name] = looks[i].moments).rms();
    if (tensor.rms && own > 0) factors[tensor.name] = *tensor.rms / own;
  }
  const std::string text = initial_values_text(plan);
  Report report = Draft{text, {{"factors", factors}}}.finish();
  report.messages.push_back({"note", text.substr(0, text.find_last_not_of('\n') + 1)});
  if (const auto unlike = unlike_base(plan, moments))
    report.messages.push_back({"warning", *unlike});
  return report;
}

}  // namespace

void bind_planning(nb::module_& module) {
  using nb::arg;
  module.def("make_plan", make_plan, arg("document"), nb::kw_only(), arg("recipe"),
             arg("optimizer"), arg("muon_scaling").none(), arg("runs"));
  const nb::class_<SavedPlan> saved(module, "SavedPlan");
  module.def("load_plan",
             [](const std::string& text) { return load_plan(parse_json(text, "the plan")); });
  module.def("load_plan_file", [](const std::string& path) {
    return load_plan(read_json_file(path, max_plan_bytes));
  });
  module.def("check_apply", check_apply, arg("plan"), arg("values"), nb::kw_only(),
             arg("may_redraw"), arg("has_stepped"));
  module.def("token_count", [](const std::string& text, const std::string& name) {
    return parse_token_count(text, name);
  });
  module.def("optimizer_kind", [](double gradient_power, double weight_power, double evenness) {
    const std::optional<Optimizer> kind = optimizer_with(gradient_power, weight_power, evenness);
    return kind ? name_of(*kind) : "";
  });
  module.def("absorbed_multipliers", [](const std::string& kind, double factor, bool has_l2) {
    const StepMultipliers step = absorbing(parse_name<Optimizer>(kind, "the optimizer"), factor);
    return std::vector{step.lr, step.epsilon, has_l2 ? step.l2 : step.decay};
  });
  module.def("decay_multiplier", [](const std::string& form, const std::string& kind, double lr,
                                    double epsilon, double decay, double l2) {
    return decay_multiplier(parse_name<DecayForm>(form, "the decay"),
                            parse_name<Optimizer>(kind, "the optimizer"), {lr, epsilon, decay, l2});
  });
}

}  // namespace deepnorm
