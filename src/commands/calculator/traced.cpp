#include "commands/calculator/traced.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/calculator/handlers.hpp"
#include "formats/files.hpp"
#include "support/table.hpp"

namespace deepnorm {
namespace {

/// The flags of a scheme, which can be read only once the model is known.
Table deferred_recipe_settings() {
  Recipe recipe;
  return {{{recipe_settings(recipe, {}, Rates::used).flags()}}};
}

Recipe recipe_for(Arguments& arguments, const Model& model) {
  Recipe recipe;
  recipe_settings(recipe, model, Rates::used).read(arguments);
  return recipe;
}

template <class Work>
auto unless_refused(Work work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    throw InputError(join(worded(refusal.reasons, Dialect::keywords), " "));
  }
}

Look read_look(const JsonField& field) {
  Look look{read_moments(field["moments"]), field["denormals"].boolean()};
  for (const JsonField& each : field["alignments"].items())
    look.alignments.push_back(read_alignment(each));
  return look;
}

/// A plan's first line, its table, and its notes.
std::string saved_plan_text(const ModelPlan& plan, const AuditTarget& target, const char* verb,
                            const std::vector<std::string>& notes) {
  std::string text =
      fmt::format("{} is {} for {}: {}\n\n{}\n", target.recipe.scheme.name, verb,
                  title_of(plan.optimizer), title_of(target.model), model_plan_table(plan));
  for (const std::string& note : notes) {
    for (const std::string_view line : split(note, '\n'))
      text += wrapped((line.starts_with("x = ") ? "    " : "") + printable(line));
  }
  return text;
}

struct InspectHandler {
  static Table table() { return {}; }
  static Report run(const Arguments& arguments) {
    const JsonField document = arguments.document();
    return inspection_report(read_observation(document), document).finish();
  }
};

struct ModelPlanHandler {
  std::optional<BaseInit> base{};
  Optimizer optimizer = Optimizer::adam;

  Table table() {
    return deferred_recipe_settings() +
           Table{{base_init_option(base, ""),
                  option("--optimizer", optimizer, choice<Optimizer>(), "")}};
  }

  Report run(Arguments& arguments) const {
    const JsonField document = arguments.document();
    const Observation seen = read_observation(document);
    const Recipe recipe = seen.model ? recipe_for(arguments, *seen.model) : Recipe{};
    ModelPlan plan = unless_refused(
        [&] { return make_plan(seen, recipe, optimizer, base.value_or(BaseInit{})); });
    for (const auto& [name, moments] : document["buffers"].members()) {
      const Look look{read_moments(moments)};
      if (!look.is_junk() && !look.is_mostly_zero()) plan.buffers.push_back(name);
    }
    Json json = answer_json({*seen.model, recipe, derive(*seen.model, recipe), optimizer});
    const std::vector<std::string> notes = worded(plan.notes, Dialect::keywords);
    json.update({{"command", "torch.plan"}, {"recipe", recipe_json(recipe)}, {"notes", notes}});
    json["warnings"] =
        warn_about(arguments, *seen.model, recipe, worded(plan.warnings, Dialect::keywords));
    json.update(model_plan_json(plan));
    return Draft{saved_plan_text(plan, {*seen.model, recipe}, "planned", notes), json}.finish();
  }
};

/// Checks a saved plan, and gives it back with each value in one form.
struct LoadHandler {
  static Table table() { return {}; }
  static Report run(const Arguments& arguments) {
    const JsonField document = arguments.files().empty()
                                   ? arguments.document()
                                   : read_json_file(arguments.files().front(), max_plan_bytes);
    const SavedPlan saved(document);
    Json json;
    for (const auto& [key, value] : document.members()) {
      if (key != "tensors") json[key] = Json::parse(value.line());
    }
    json.update(model_plan_json(saved.plan));
    return Draft{"", json}.finish();
  }
};

struct ApplyHandler {
  bool may_redraw = false;

  Table table() { return {{option("--redraw", may_redraw, on_or_off(), "")}}; }

  Report run(Arguments& arguments) const {
    const JsonField document = arguments.document();
    const SavedPlan saved(document["plan"]);
    std::vector<Look> looks;
    for (const JsonField& field : document["tensors"].items()) looks.push_back(read_look(field));
    std::vector<std::pair<std::string, Look>> buffers;
    for (const auto& [name, field] : document["buffers"].members())
      buffers.emplace_back(name, read_look(field));
    unless_refused([&] {
      require_initialized(saved.plan, looks, buffers);
      if (!may_redraw) require_fresh(saved.plan, looks, document["stepped"].boolean());
    });
    Json factors = Json::object();
    for (std::size_t i = 0; i < looks.size(); ++i) {
      const ParameterPlan& tensor = saved.plan.tensors.at(i);
      if (tensor.rms && looks[i].moments.rms() > 0)
        factors[tensor.name] = *tensor.rms / looks[i].moments.rms();
    }
    const std::string text =
        saved_plan_text(saved.plan, saved.target, "applied", texts_of(document["plan"]["notes"]));
    arguments.say("note", text.substr(0, text.find_last_not_of('\n') + 1));
    return Draft{text, {{"factors", factors}}}.finish();
  }
};

struct ModelAuditHandler {
  Standard standard{};

  Table table() {
    return deferred_recipe_settings() +
           Table{{option("--strict", standard.strict, on_or_off(), ""),
                  base_init_option(standard.base, ""),
                  option("--applied", standard.is_applied, on_or_off(), ""),
                  option("--lr", standard.learning_rate, positive(), ""),
                  option("--steps-like", standard.steps_like, choice<Optimizer>(), "")}};
  }

  /// Of a model that cannot be run on one rank, there is only the optimizer.
  static Observation by_name(const JsonField& document, Observation seen) {
    const std::vector<std::string> frozen = texts_of(document["frozen"]);
    for (SeenTensor& tensor : seen.tensors)
      tensor.is_trainable = std::count(frozen.begin(), frozen.end(), tensor.name) == 0;
    seen.optimizers = read_optimizers(document["optimizers"]);
    if (!seen.optimizers.empty()) seen.unseen.erase(Aspect::optimizer);
    return seen;
  }

  Report run(Arguments& arguments) {
    const JsonField document = arguments.document();
    std::optional<SavedPlan> saved;
    if (const auto plan = document.optional("plan")) standard.plan = &saved.emplace(*plan).plan;
    const Observation seen =
        document.has("stacks") ? read_observation(document) : by_name(document, saved.value().seen);
    if (saved && seen.model && *seen.model != saved->target.model) {
      throw InputError(fmt::format("the plan is for another model ({}) than this one runs as ({}).",
                                   title_of(saved->target.model), title_of(*seen.model)));
    }
    if (seen.model) {
      standard.target =
          saved ? saved->target : AuditTarget{*seen.model, recipe_for(arguments, *seen.model)};
    }
    Draft draft = audit_report(judge(seen, standard), standard.strict, Dialect::keywords);
    draft.json["warnings"] = Json::array();
    return draft.finish();
  }
};

}  // namespace

std::vector<Command> traced_commands() {
  const auto called = [](const std::string& name) {
    return Command{name, "", {fmt::format("deepnorm.torch.{}(model, example)", name)}, "a model"};
  };
  return {with_handler(InspectHandler{}, called("inspect")),
          with_handler(ModelPlanHandler{}, called("plan")),
          with_handler(LoadHandler{}, called("load")),
          with_handler(ApplyHandler{}, called("apply")),
          with_handler(ModelAuditHandler{}, called("audit"))};
}

}  // namespace deepnorm
