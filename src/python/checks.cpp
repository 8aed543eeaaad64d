// What deepnorm.torch's checks call. They send an observation, and add their own findings.

#include <fmt/format.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "commands/calculator/handlers.hpp"
#include "deepnorm/growth.hpp"
#include "planning/planner.hpp"
#include "python/modules.hpp"
#include "support/table.hpp"

namespace nb = nanobind;

namespace deepnorm {
namespace {

using Names = std::vector<std::string>;
/// A cause, a message, a fix, and the tensors at fault.
using Failure = std::tuple<std::string, std::string, std::string, Names>;

struct ModelAssessment {
  Observation seen;
  Assessment audit;
  bool strict = false;
  std::vector<std::pair<std::string, std::string>> messages{};
};

/// Of a model that cannot be run, there is only the optimizer.
Observation by_name(const JsonField& document, Observation seen) {
  const Names frozen = texts_of(document["frozen"]);
  for (SeenTensor& tensor : seen.tensors)
    tensor.is_trainable = std::ranges::count(frozen, tensor.name) == 0;
  if (document["has_optimizer"].boolean()) seen.unseen.erase(Aspect::optimizer);
  return seen;
}

ModelAssessment assess(const std::string& observation, const SavedPlan* saved,
                       const std::map<std::string, std::string>& keywords, bool strict,
                       bool is_applied) {
  Standard standard{.strict = strict, .is_applied = is_applied};
  Recipe recipe;
  Table base{{base_init_option(standard.base, "")}};
  const Table all = recipe_settings(recipe, {}, Rates::used) + base;
  Arguments arguments({.name = "audit", .summary = "", .examples = {}, .flags = all.flags()},
                      {keywords}, {});
  base.read(arguments);

  const JsonField document = parse_json(observation, "the observation");
  if (saved) standard.plan = &saved->plan;
  Observation seen = saved && !document.has("stacks") ? by_name(document, saved->seen)
                                                      : read_observation(document);
  const bool differs =
      saved && !saved->plan.is_relative && seen.model && *seen.model != saved->target->model;
  if (differs && seen.doubts.empty() && seen.puzzles.empty()) {
    throw InputError(fmt::format("the plan is for another model ({}) than this one runs as ({}).",
                                 title_of(saved->target->model), title_of(*seen.model)));
  }
  if (seen.model && !saved) {
    recipe_settings(recipe, *seen.model, Rates::used).read(arguments);
    standard.target = {*seen.model, recipe};
  }
  if (seen.model && saved && !differs) standard.target = saved->target;
  if (standard.target && seen.saw(Aspect::forward)) standard.target->model = *seen.model;
  Assessment audit = judge(seen, standard);
  ModelAssessment made{std::move(seen), std::move(audit), strict};
  for (const Message& each : arguments.send_messages())
    made.messages.emplace_back(each.kind, each.text);
  return made;
}

ModelAssessment with_findings(ModelAssessment made, const std::vector<Failure>& failures,
                              const Names& doubts, const Names& notes) {
  Assessment& audit = made.audit;
  const Side side = made.seen.stacks.empty() ? Side::decoder : made.seen.stacks.back().side;
  for (const auto& [cause, message, fix, tensors] : failures)
    audit.findings.push_back({cause, side, message, fix, {}, tensors});
  audit.doubts.insert(audit.doubts.end(), doubts.begin(), doubts.end());
  audit.notes.insert(audit.notes.end(), notes.begin(), notes.end());
  audit.settle_verdict();
  return made;
}

/// For an audit with no plan: each tensor's group, and its multipliers.
auto wanted_multipliers(const ModelAssessment& made, const std::string& kind) {
  std::map<std::string, std::pair<std::string, std::array<double, 4>>> wanted;
  if (!made.audit.target) return wanted;
  const auto optimizer = parse_name<Optimizer>(kind, "the optimizer");
  for (const ParameterPlan& one :
       plan_steps(made.seen, made.audit.target->recipe, optimizer, made.audit.factors))
    wanted[one.name] = {one.group, {one.step.lr, one.step.epsilon, one.step.decay, one.step.l2}};
  return wanted;
}

/// Empty unless a scheme with no base lets the update grow under this optimizer.
std::string growth_note(const ModelAssessment& made, const std::string& kind) {
  const std::optional<AuditTarget>& target = made.audit.target;
  if (!target || target->recipe.base) return {};
  const auto optimizer = parse_name<Optimizer>(kind, "the optimizer");
  const auto slopes = predict_growth(target->model, target->recipe, optimizer).slope;
  if (!slopes || (*slopes)[Trained::all] <= 0) return {};
  return fmt::format(
      "Under {} on every tensor, this scheme's update still grows as depth^{:.2g}. Give the plan "
      "base_layers.",
      title_of(optimizer), (*slopes)[Trained::all]);
}

}  // namespace

void bind_checks(nb::module_& module) {
  using nb::arg;
  nb::class_<ModelAssessment>(module, "Assessment")
      .def(nb::init<>())
      .def_prop_ro("looks_trained",
                   [](const ModelAssessment& made) { return made.audit.looks_trained; })
      .def_ro("messages", &ModelAssessment::messages)
      .def_prop_ro("has_base",
                   [](const ModelAssessment& made) {
                     return made.audit.target && made.audit.target->recipe.base;
                   })
      .def("step_multipliers", wanted_multipliers)
      .def("growth_note", growth_note)
      .def("with_findings", with_findings)
      .def("audit_report",
           [](const ModelAssessment& made) {
             Draft draft = audit_report(made.audit, made.strict);
             draft.json["warnings"] = Json::array();
             return draft.finish();
           })
      .def("diagnosis_report", [](const ModelAssessment& made, const std::string& summary,
                                  const std::vector<Row>& table) {
        return diagnosis_report(made.audit, summary, table).finish();
      });
  module.def("assess", assess, arg("observation"), nb::kw_only(), arg("plan").none(), arg("recipe"),
             arg("strict"), arg("is_applied"));
  module.def("assess_without_scheme", [](const std::string& observation) {
    const Observation seen = read_observation(parse_json(observation, "the observation"));
    return ModelAssessment{seen, diagnose(seen)};
  });
  module.def("inspect", [](const std::string& observation) {
    const JsonField document = parse_json(observation, "the observation");
    return inspection_report(read_observation(document), document).finish();
  });
  module.def("some_of", some_of);
}

}  // namespace deepnorm
