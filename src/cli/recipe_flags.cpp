#include <fmt/format.h>

#include "cli/config_flag.hpp"
#include "cli/model_flags.hpp"
#include "cli/output.hpp"
#include "deepnorm/error.hpp"
#include "deepnorm/growth.hpp"
#include "formats/scheme_json.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

void note_changed_residual(ModelConfig& config, const Model& model, const Scheme& scheme) {
  if (scheme.placement != Placement::post) return;
  for (const Side side : model.sides()) {
    const std::optional<bool> post_norm = config.says("post_norm", side);
    if (post_norm.value_or(false)) continue;
    config.assume(fmt::format(
        "{} {} changes its residual connection to LN(alpha * x + f(x)), so these constants are for "
        "a new model of this size, and not for existing weights.",
        post_norm ? "as published, this model is not post-norm."
                  : "the file does not say where the norm sits. Unless the model is post-norm,",
        scheme.name == "deepnorm" ? "DeepNorm" : scheme.name));
  }
}

Model read_base(const Arguments& arguments, const Model& model) {
  const std::vector<std::int64_t> depths = arguments.wholes("--base-layers", 1, max_layers);
  if (depths.size() > model.sides().size()) {
    throw InputError(fmt::format("--base-layers is {}. Give one depth{}.",
                                 in_quotes(*arguments.text("--base-layers")),
                                 model.arch() == Arch::encdec ? ", or two as N,M" : ""));
  }
  if (depths.size() == 1) return model.at_depth(depths.front());
  Model base = model;
  base.stacks[Side::encoder]->layers = depths.front();
  base.stacks[Side::decoder]->layers = depths.back();
  return base;
}

}  // namespace

FlagGroup recipe_flags() {
  std::vector<std::string> names;
  for (const Scheme& scheme : built_in_schemes()) names.push_back(scheme.name);
  return {"Scheme",
          {{"--scheme", "NAME|FILE",
            fmt::format("{}; or a JSON scheme file. Default: deepnorm.", join(names, ", "))},
           {"--exact", "", "Use the derived 0.8138 and 0.8689, not the paper's 0.81 and 0.87."},
           {"--base-layers", "L|N,M",
            "The depth at which your learning rate is known to work. Scales each group's rate so "
            "that a step moves the model as far as it does there."},
           {"--alpha", "X", "Your own alpha, for a single stack."},
           {"--beta", "X", "Your own beta, for a single stack."},
           {"--encoder-alpha", "X", "Your own alpha for the encoder."},
           {"--encoder-beta", "X", "Your own beta for the encoder."},
           {"--decoder-alpha", "X", "Your own alpha for the decoder."},
           {"--decoder-beta", "X", "Your own beta for the decoder."}}};
}

Recipe read_recipe(const Arguments& arguments, const Model& model) {
  Recipe recipe{.scheme = load_scheme(arguments.text("--scheme").value_or("deepnorm")),
                .exact = arguments.has("--exact")};
  for (const Side side : model.sides()) {
    recipe.alpha[side] = arguments.positive(flag_for(arguments, model.arch(), side, "alpha"));
    recipe.beta[side] = arguments.positive(flag_for(arguments, model.arch(), side, "beta"));
  }
  if (arguments.has("--base-layers")) recipe.base = read_base(arguments, model);
  if (ModelConfig* config = given_config(arguments)) {
    note_changed_residual(*config, model, recipe.scheme);
    report_config(arguments);
  }
  return recipe;
}

Recipe read_recipe_without_rates(const Arguments& arguments, const Model& model) {
  Recipe recipe = read_recipe(arguments, model);
  if (recipe.base) note_once("--base-layers scales learning rates only, so it has no effect here.");
  recipe.base.reset();
  return recipe;
}

std::vector<std::string> warn_about(const Model& model, const Recipe& recipe) {
  const Constants constants = derive(model, recipe);
  std::vector<std::string> warnings;
  for (const Side side : model.sides()) {
    const StackConstants& own = constants[side];
    const std::optional<double> needed = restoring_alpha(model.stack(side), own);
    if (needed && own.alpha < 0.99 * *needed && !recipe.base) {
      warnings.push_back(fmt::format(
          "the norm inside the {}'s conv branch cancels beta and breaks the bound. alpha = {:.7g} "
          "({}) restores it under SGD.",
          name_of(side), *needed, own.coupling == 1 ? "K^(1/2)" : "(K * coupling)^(1/2)"));
    }
    if (own.placement == Placement::pre && own.alpha != 1) {
      warnings.push_back(fmt::format(
          "alpha is {:.7g} in the pre-norm {}, where no norm undoes it: the residual stream is "
          "multiplied by it in every sublayer.",
          own.alpha, name_of(side)));
    }
  }
  for (const std::string& warning : warnings) print_warning(warning);
  return warnings;
}

}  // namespace deepnorm
