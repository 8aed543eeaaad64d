#include "cli/model_flags.hpp"

#include <fmt/format.h>

#include "cli/config_flag.hpp"
#include "cli/output.hpp"
#include "deepnorm/error.hpp"
#include "deepnorm/growth.hpp"
#include "formats/scheme_json.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

std::vector<Side> sides_of(Arch arch) {
  if (arch == Arch::encdec) return {Side::encoder, Side::decoder};
  return {arch == Arch::encoder ? Side::encoder : Side::decoder};
}

std::string side_flag(Side side, std::string_view name) {
  return fmt::format("--{}-{}", name_of(side), name);
}

/// The flag that sets `name` for one stack: --name for a single stack, --encoder-name for two.
std::string flag_for(const Arguments& arguments, Arch arch, Side side, std::string_view name) {
  const std::string plain = fmt::format("--{}", name);
  const std::string own = side_flag(side, name);
  const std::string other = side_flag(side == Side::encoder ? Side::decoder : Side::encoder, name);
  if (arch == Arch::encdec && arguments.has(plain)) {
    throw InputError(fmt::format("{} is for a single stack. With --arch encdec, use {} and {}.",
                                 plain, own, other));
  }
  if (arch != Arch::encdec && arguments.has(other)) {
    throw InputError(fmt::format("{} is for a stack that --arch {} lacks. Use {}.", other,
                                 name_of(arch), plain));
  }
  arguments.forbid_together(plain, own);
  return arguments.has(plain) ? plain : own;
}

std::optional<std::int64_t> read_layers(const Arguments& arguments, Arch arch, Side side) {
  const std::vector<std::string> flags =
      arch == Arch::encdec ? std::vector<std::string>{side_flag(side, "layers"), "--layers"}
                           : std::vector<std::string>{"--encoder-layers", "--decoder-layers",
                                                      "--layers", "--sublayers"};
  std::optional<std::int64_t> layers;
  for (auto flag = flags.begin(); flag != flags.end(); ++flag) {
    for (auto later = flag + 1; later != flags.end(); ++later) {
      arguments.forbid_together(*flag, *later);
    }
    if (arguments.has(*flag)) layers = arguments.whole(*flag, 1, max_layers);
  }
  return layers;
}

[[noreturn]] void refuse_missing_depth(Arch arch, Side side) {
  throw InputError(fmt::format(
      "the {}'s depth is missing. Give {} LAYERS{}.", name_of(side),
      side == Side::encoder ? "-N" : "-M",
      arch == Arch::encdec ? ", as in -N 100 -M 100, or --layers for both stacks" : ""));
}

/// With --sublayers, each sublayer of the pattern counts as a layer.
Pattern one_sublayer_each(const Pattern& pattern) {
  Pattern flat;
  for (const Layer& layer : pattern) {
    for (const Sublayer& sublayer : layer) flat.push_back({sublayer});
  }
  return flat;
}

/// `layers_of` and `pattern_of` are asked only for what no flag gives.
Model read_stacks(const Arguments& arguments, Arch arch,
                  const std::function<std::int64_t(Side)>& layers_of,
                  const std::function<Pattern(Side)>& pattern_of) {
  if (arch == Arch::encdec && arguments.has("--sublayers")) {
    throw InputError(
        "--sublayers is for a single stack. With --arch encdec, give -N and -M, with "
        "--encoder-pattern and --decoder-pattern.");
  }
  Model model;
  for (const Side side : sides_of(arch)) {
    const std::optional<std::int64_t> given = read_layers(arguments, arch, side);
    const std::int64_t layers = given ? *given : layers_of(side);
    const auto text = arguments.text(flag_for(arguments, arch, side, "pattern"));
    const Pattern pattern = text ? parse_pattern(*text) : pattern_of(side);
    model.stacks[side] =
        Stack{arguments.has("--sublayers") ? one_sublayer_each(pattern) : pattern, layers};
  }
  model.validate();
  report_config(arguments);
  return model;
}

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

FlagGroup model_flags() {
  return {"Model",
          {{"--config", "FILE",
            "A model's config.json or its folder, or a torchscale or fairseq configuration as "
            "JSON. Flags win over the file."},
           {"--arch", "NAME", "encoder, decoder or encdec (also bert, gpt, t5)."},
           {"-N,--encoder-layers", "N", "The encoder's layers, from 1 to 1000000000."},
           {"-M,--decoder-layers", "M", "The decoder's layers. A single stack takes -N or -M."},
           {"--layers", "L", "The layers of every stack."},
           {"--sublayers", "K", "A single stack's residual additions, in place of its layers."},
           {"--pattern", "LIST",
            "One layer's sublayers, from attn, ffn and conv. Default: attn,ffn. attn+ffn is "
            "parallel, and / splits a cycle of layers."},
           {"--encoder-pattern", "LIST", "The same for an encoder-decoder's encoder."},
           {"--decoder-pattern", "LIST", "And for its decoder. Default: attn,cross,ffn."}}};
}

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

Arch read_arch(const Arguments& arguments) {
  if (const std::optional<Arch> arch = arguments.choice<Arch>("--arch")) return *arch;
  if (ModelConfig* config = given_config(arguments)) return config->arch();
  throw InputError(
      "--arch is missing. Choose from: encoder, decoder, encdec; as in --arch encdec -N 100 -M "
      "100. Or give --config FILE.");
}

Model read_model(const Arguments& arguments, std::optional<std::int64_t> default_depth) {
  ModelConfig* config = given_config(arguments);
  const Arch arch = read_arch(arguments);
  if (arguments.has("--encoder-layers") || arguments.has("--decoder-layers")) default_depth.reset();
  return read_stacks(
      arguments, arch,
      [&](Side side) {
        if (config == nullptr && !default_depth) refuse_missing_depth(arch, side);
        return config != nullptr ? config->layers(arch, side) : *default_depth;
      },
      [&](Side side) {
        return config != nullptr ? config->pattern(arch, side) : paper_pattern(arch, side);
      });
}

Model read_model_over(const Arguments& arguments, const Model& found) {
  if (arguments.has("--config")) return read_model(arguments);
  const Arch arch = arguments.choice<Arch>("--arch").value_or(found.arch());
  const auto stack = [&](Side side) {
    if (found.stacks[side]) return found.stack(side);
    if (arch == Arch::encdec) refuse_missing_depth(arch, side);
    return found.stack(found.sides().front());
  };
  const bool same_stacks = (arch == Arch::encdec) == (found.arch() == Arch::encdec);
  return read_stacks(
      arguments, arch, [&](Side side) { return stack(side).layers; },
      [&](Side side) { return same_stacks ? stack(side).pattern : paper_pattern(arch, side); });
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
