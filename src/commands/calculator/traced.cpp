#include "commands/calculator/traced.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "audit/mistakes.hpp"
#include "audit/traced/rules.hpp"
#include "commands/calculator/handlers.hpp"
#include "support/numbers.hpp"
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

/// All that could make a scheme's numbers wrong for this model.
std::vector<std::string> obstacles(const Observation& seen, const Constants& constants) {
  std::vector<std::string> all = seen.puzzles;
  if (needs_roles(constants)) all.insert(all.end(), {unknown_roles(seen), seen.inner_factors});
  std::erase(all, "");
  return all;
}

[[noreturn]] void refuse_model(const std::vector<std::string>& reasons) {
  throw InputError(
      fmt::format("the model is not understood well enough, so nothing is changed. {} verify can "
                  "still measure it.",
                  join(reasons, " ")));
}

std::string shared_weights(const Observation& seen) {
  std::vector<std::string> names;
  for (const SeenTensor& tensor : seen.tensors) {
    if (tensor.job == Job::matrix && tensor.places.size() > 1) names.push_back(tensor.name);
  }
  if (names.empty()) return {};
  return fmt::format(
      "Several sublayers share {}. The scheme's rules are for sublayers with their own weights, so "
      "measure this model with verify.",
      some_of(names));
}

/// A model that a scheme can be put on.
struct Subject {
  Observation seen;
  Recipe recipe{};
  Constants constants{};

  explicit Subject(Arguments& arguments) : seen(read_observation(arguments.document())) {
    if (!seen.model) refuse_model(seen.puzzles);
    recipe = recipe_for(arguments, *seen.model);
    constants = derive(*seen.model, recipe);
    require_sites(seen, constants, recipe);
    if (const auto reasons = obstacles(seen, constants); !reasons.empty()) refuse_model(reasons);
    std::vector<std::string> warnings{unreached_matrices(seen), shared_weights(seen)};
    std::erase(warnings, "");
    warn_about(arguments, *seen.model, recipe, warnings);
  }
};

struct InspectHandler {
  static Table table() { return {}; }
  static Report run(const Arguments& arguments) {
    const JsonField document = arguments.document();
    return inspection_report(read_observation(document), document).finish();
  }
};

struct ApplyHandler {
  std::optional<BaseInit> base{};

  Table table() { return deferred_recipe_settings() + Table{{base_init_option(base, "")}}; }

  Report run(Arguments& arguments) const {
    const auto [seen, recipe, constants] = Subject(arguments);
    const Answer answer{*seen.model, recipe, constants};
    Json json = answer_json(answer);
    json["command"] = "apply";
    json["corrections"] = json_list(corrections(seen, constants, recipe), [](const Correction& c) {
      return Json{{"branch", c.branch}, {"input", c.input}};
    });
    json["draws"] = json_list(draws(seen, constants, base.value_or(BaseInit{})), [](const auto& d) {
      return d ? Json{{"mean", d->mean}, {"std", d->deviation}} : Json();
    });
    json["embedding_factors"] = Json::object();
    for (const SeenStack& stack : seen.stacks) {
      const std::string doubt = doubt_about_input(stack, recipe);
      if (doubt.empty()) continue;
      if (stack.embeddings.empty() || stack.input_rms == 0) {
        arguments.say("warning", doubt);
        continue;
      }
      for (const std::string& name : stack.embeddings)
        json["embedding_factors"][name] = 1 / stack.input_rms;
      arguments.say(
          "note",
          fmt::format("{} is multiplied by {:.3g}, since {} needs an input with an rms of 1.",
                      some_of(stack.embeddings), 1 / stack.input_rms, recipe.scheme.name));
    }
    std::vector<Row> rows{{"stack", "sublayers", "alpha", "beta", "branch"}};
    for (const Side side : seen.model->sides()) {
      const StackConstants& own = constants[side];
      rows.push_back({name_of(side), std::to_string(own.sublayers), significant(own.alpha, 7),
                      significant(own.beta(), 7), significant(own.top().branch_multiplier, 7)});
    }
    if (const std::string roles = unknown_roles(seen); !roles.empty())
      arguments.say("note", roles + " They keep their values.");
    return Draft{fmt::format("{} is applied: {}\n\n{}", recipe.scheme.name, title_of(*seen.model),
                             table_text(rows, "lr")),
                 json}
        .finish();
  }
};

struct GroupsHandler {
  Optimizer optimizer = Optimizer::adam;
  std::optional<double> learning_rate{};
  std::optional<double> decay{};
  double epsilon = StackConstants{}.adam_epsilon[Group::matrices];

  Table table() {
    const Kind<double> zero_or_more{"X", [](std::string_view text, const std::string& flag) {
                                      return parse_real(text) == 0.0 ? 0
                                                                     : positive().parse(text, flag);
                                    }};
    return deferred_recipe_settings() +
           Table{{option("--optimizer", optimizer, choice<Optimizer>(), ""),
                  option("--lr", learning_rate, positive(), ""),
                  option("--weight-decay", decay, zero_or_more, ""),
                  option("--eps", epsilon, positive(), "")}};
  }

  Report run(Arguments& arguments) const {
    if (!learning_rate) throw InputError("no learning rate is given. Add lr.");
    const Subject subject(arguments);
    std::map<std::string, Json> groups;
    for (const auto& [name, rate] : parameter_rates(subject.seen, subject.constants, optimizer)) {
      const bool takes_muon = optimizer == Optimizer::muon && rate.is_hidden_matrix;
      const std::string label = rate.group + (takes_muon    ? ".muon"
                                              : rate.decays ? ""
                                                            : ".no_decay");
      Json& group = groups[label];
      group["params"].push_back(name);
      group.update({{"name", label},
                    {"lr", *learning_rate * rate.multiplier},
                    {"lr_multiplier", rate.multiplier}});
      // Decay is the rate times this, and so stays as it is at the base depth.
      if (decay)
        group["weight_decay"] = rate.decays && rate.multiplier > 0 ? *decay / rate.multiplier : 0;
      if (optimizer == Optimizer::muon) group["use_muon"] = takes_muon;
      if (row_of(optimizer).has_epsilon && !takes_muon &&
          (rate.epsilon_multiplier != 1 || arguments.has("--eps")))
        group["eps"] = epsilon * rate.epsilon_multiplier;
    }
    return Draft{"",
                 {{"groups", json_list(groups, [](const auto& named) { return named.second; })}}}
        .finish();
  }
};

struct ModelAuditHandler {
  AuditOptions options{};
  std::optional<double> learning_rate{};
  std::optional<Optimizer> steps_like{};
  bool reads_weights = false;

  Table table() {
    return deferred_recipe_settings() +
           Table{{option("--strict", options.strict, on_or_off(), ""),
                  base_init_option(options.base, ""),
                  option("--weights", reads_weights, on_or_off(), ""),
                  option("--lr", learning_rate, positive(), ""),
                  option("--steps-like", steps_like, choice<Optimizer>(), "")}};
  }

  [[nodiscard]] SeenOptimizer read_optimizer(const JsonField& field) const {
    SeenOptimizer optimizer{steps_like, field["class"].text()};
    if (!steps_like) optimizer.kind = optimizer_in(optimizer.title);
    for (const JsonField& group : field["groups"].items()) {
      for (const JsonField& name : group["params"].items())
        optimizer.members.push_back(
            {name.text(), group["lr"].number(), group["eps"].number_or_nan()});
    }
    return optimizer;
  }

  void judge(Arguments& arguments, const JsonField& document, const Observation& seen,
             WeightAudit& audit) const {
    audit.found = *seen.model;
    audit.target = {*seen.model, recipe_for(arguments, *seen.model)};
    const Constants constants = derive(*seen.model, audit.target->recipe);
    // Weights that look trained withdraw their own findings, so they come first.
    if (reads_weights) audit_tensors(seen, options, audit);
    if (!audit.findings.empty())
      audit.notes.emplace_back(
          "deepnorm.torch.apply draws every matrix, and resets the norms and biases.");
    if (!reads_weights) audit.notes.emplace_back("The weights were not checked.");
    audit_forward(seen, read_observation(document["training"]), audit);
    std::vector<SeenOptimizer> optimizers;
    for (const JsonField& field : document["optimizers"].items())
      optimizers.push_back(read_optimizer(field));
    if (optimizers.empty()) {
      audit.notes.emplace_back("No optimizer was given, so the learning rates were not checked.");
    } else {
      audit_groups(seen, optimizers, learning_rate, audit);
    }
    std::vector<std::string> doubts = obstacles(seen, constants);
    doubts.insert(doubts.end(), {unreached_matrices(seen), shared_weights(seen)});
    for (const SeenStack& stack : seen.stacks) {
      if (reads_weights && !audit.looks_trained)
        doubts.push_back(doubt_about_input(stack, audit.target->recipe));
    }
    // A scheme that is known not to hold for this model is no pass.
    for (const std::string& warning : warnings_about(*seen.model, audit.target->recipe))
      doubts.push_back("The scheme may not hold: " + warning);
    std::erase(doubts, "");
    audit.doubts.insert(audit.doubts.begin(), doubts.begin(), doubts.end());
  }

  Report run(Arguments& arguments) const {
    const JsonField document = arguments.document();
    const Observation seen = read_observation(document);
    WeightAudit audit;
    audit.doubts = seen.model ? audit.doubts : seen.puzzles;
    if (seen.model) judge(arguments, document, seen, audit);
    audit.verdict = !audit.findings.empty() ? AuditVerdict::fail
                    : audit.doubts.empty()  ? AuditVerdict::pass
                                            : AuditVerdict::inconclusive;
    Draft draft = audit_report(audit, options.strict);
    draft.json["warnings"] = Json::array();
    return draft.finish();
  }
};

}  // namespace

std::vector<Command> traced_commands() {
  const auto named = [](const std::string& name) {
    return Command{name, "", {fmt::format("deepnorm.torch.{}(model, example)", name)}, "a model"};
  };
  return {with_handler(InspectHandler{}, named("inspect")),
          with_handler(ApplyHandler{}, named("apply")),
          with_handler(GroupsHandler{}, named("param_groups")),
          with_handler(ModelAuditHandler{}, named("audit"))};
}

}  // namespace deepnorm
