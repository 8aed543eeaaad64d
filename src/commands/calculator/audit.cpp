#include <algorithm>

#include "audit/name_rules.hpp"
#include "audit/other_tensors.hpp"
#include "commands/calculator/handlers.hpp"

namespace deepnorm {
namespace {

AuditTarget read_target(Arguments& arguments, const Model& found) {
  AuditTarget target{.model = read_model_over(arguments, found)};
  recipe_settings(target.recipe, target.model, Rates::ignored).read(arguments);
  for (const Side side : target.model.sides())
    target.heads[side] = given_size(arguments, "heads", side).value_or(0);
  ModelConfig* config = arguments.config();
  // Each stack needs its own flag, or one that serves both.
  const auto is_given = [&](const std::string& name) {
    const std::vector<Side> sides = target.model.sides();
    return config != nullptr || arguments.has("--sublayers") || arguments.has("--" + name) ||
           std::all_of(sides.begin(), sides.end(),
                       [&](Side side) { return arguments.has("--" + name_of(side) + '-' + name); });
  };
  target.depth_is_given = is_given("layers");
  target.pattern_is_given = is_given("pattern");
  if (config == nullptr) return target;
  const std::string& family = config->rules().family();
  if (config->rules().knows_family() || norms_add_one(family)) target.family = family;
  target.fused_by_head = config->says("fused_by_head").value_or(target.fused_by_head);
  if (!arguments.has("--base-init"))
    target.normal_scale = config->init_deviation().value_or(target.normal_scale);
  return target;
}

struct AuditHandler {
  AuditOptions options{};
  std::string names_file{};

  Table table() {
    // The model and the scheme are read later, over what the weights show.
    AuditTarget later{};
    const Table target =
        model_settings(later.model) + recipe_settings(later.recipe, later.model, Rates::ignored);
    return section(
               "Audit",
               {option("--strict", options.strict, on_or_off(),
                       "Fail any base initialization but Xavier, beta on an embedding or a head, "
                       "and a norm that cancels beta."),
                base_init_option(options.base,
                                 "The base that your code draws from, if it is not recognized"),
                {{{"--heads", "H", "Attention heads, for a matrix that is fused head by head."}}},
                option("--prefix", options.prefix, any_text("TEXT"),
                       "Read only the tensors whose names begin with this."),
                option("--names", names_file, any_text("FILE"),
                       "JSON that gives globs over tensor names a role of plan, or qkv, norm, "
                       "embedding, head or ignore."),
                json_flag()}) +
           Table{{{target.flags()}}}.without({"--alpha", "--encoder-alpha", "--decoder-alpha"});
  }

  Report run(Arguments& arguments) {
    if (arguments.has("--names")) options.names = read_name_rules(names_file);
    options.target = [&](const Model& found) { return read_target(arguments, found); };
    struct Stopped : std::exception {};
    options.on_progress = [&](double share) {
      if (arguments.progress() && !arguments.progress()(share)) throw Stopped{};
    };
    WeightAudit audit;
    try {
      audit = audit_weights(arguments.files(), options);
    } catch (const Stopped&) {
      return {.status = Status::interrupted};
    }
    audit.notes.emplace_back(
        "Alpha is not in the weights. Test your forward pass with deepnorm-sim vector, or in "
        "Python "
        "with deepnorm.torch.audit.");
    Draft draft = audit_report(audit, options.strict);
    draft.json["warnings"] = audit.target
                                 ? warn_about(arguments, audit.target->model, audit.target->recipe)
                                 : std::vector<std::string>{};
    return finish(arguments, draft);
  }
};

}  // namespace

Command audit_command() {
  return with_handler(AuditHandler{},
                      {"audit",
                       "Check that freshly initialized weights have the right gains.",
                       {"deepnorm-calc audit model.safetensors",
                        "deepnorm-calc audit model.safetensors --strict --json"},
                       "Weights as .safetensors: one file, its shards, their index file, or a "
                       "folder. Names and shapes give the model, unless the flags do."});
}

}  // namespace deepnorm
