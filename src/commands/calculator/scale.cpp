#include <fmt/format.h>

#include "commands/calculator/handlers.hpp"
#include "formats/files.hpp"
#include "formats/scheme_json.hpp"
#include "planning/planner.hpp"
#include "support/numbers.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

constexpr std::array run_flags{"--base-batch-tokens", "--base-tokens", "--batch-tokens",
                               "--tokens"};

Kind<double> token_count() { return {"N", parse_token_count}; }

Kind<double> number_below(double limit) {
  return {
      "X", [limit](std::string_view text, const std::string& flag) {
        const double number = parse_real(text).value_or(-1);
        if (number >= 0 && number < limit) return number;
        throw InputError(fmt::format("{} is {}. Give a number that is 0 or more, and under {:g}.",
                                     flag, in_quotes(text), limit));
      }};
}

/// Flags win over the config, and a size that neither gives has its usual ratio to the width.
Outline read_outline(Arguments& arguments) {
  Outline outline;
  model_settings(outline.model).read(arguments);
  if (outline.model.count(Branch::convolution) > 0)
    throw InputError("scale lists no tensors for a conv branch. Use deepnorm.torch.plan.");
  ModelConfig* config = arguments.config();
  if (config == nullptr && !arguments.has("--width"))
    throw InputError("the model's width is missing. Give --width, or --config.");
  const Side last = outline.model.sides().back();
  for (const Side side : outline.model.sides()) {
    Shape& shape = outline.shapes[side] = read_real_shape(arguments, side);
    if (config == nullptr && !arguments.has("--ffn")) shape.ffn = 4 * shape.width;
    outline.head_sizes[side] = shape.size_of_head();
    outline.outputs[side] = shape.heads * shape.size_of_head();
    if (config == nullptr) continue;
    if (!arguments.has("--width") && !arguments.has("--heads") && !arguments.has("--head-size"))
      outline.outputs[side] = stated_widths(*config, side).attention.value();
    if (arguments.config_says("no_biases", side)) shape.biases = Biases::none;
    shape.qk_norm = parse_name<QkNorm>(
        if_readable([&] { return config->qk_norm(side); }).value_or("none"), "qk_norm");
  }
  if (config == nullptr) return outline;
  const auto size = [&](const char* setting) {
    return if_readable([&] { return config->size(setting, last, ""); });
  };
  outline.sites = if_readable([&] { return config->norm_sites(last); }).value_or(outline.sites);
  outline.experts = size("experts").value_or(0);
  if (outline.experts > 1 && size("expert_ffn") && size("ffn"))
    outline.other_ffns["dense_ffn_out"] = *size("ffn");
  if (outline.experts > 1 && size("shared_ffn"))
    outline.other_ffns["shared_ffn_out"] = *size("shared_ffn");
  const auto branch =
      if_readable([&] { return config->stated("branch", last, outline.model.stack(last).layers); });
  if (!branch.empty()) outline.branch = branch.front().value;
  outline.logits = config->logit_multiplier(outline.shapes[last].width);
  outline.vocabulary = size("vocabulary");
  const std::optional<bool> is_tied = if_readable([&] { return config->says("tied_head"); });
  // transformers leaves the key out where the head is tied, and older families tie it by default.
  outline.is_tied = is_tied.value_or(
      config->rules().keys().document().has("transformers_version") ||
      (config->rules().knows_family() && outline.shapes[last].activation != Activation::swiglu));
  if (!is_tied)
    config->assume(fmt::format("the head is taken to be {}tied (tie_word_embeddings).",
                               outline.is_tied ? "" : "un"));
  return outline;
}

/// The base is read as the model is, with its own flags in place of the model's.
Outline read_base_outline(Arguments& arguments, const Outline& target) {
  Outline base = target;
  if (arguments.has("--base-config")) {
    try {
      Arguments own = arguments.of_base(
          {"--arch", "--pattern", "--encoder-pattern", "--decoder-pattern", "--activation"});
      base = read_outline(own);
      for (const std::string& assumed : own.config()->assumptions())
        arguments.say("note", "in the base, " + assumed);
    } catch (const InputError& error) {
      throw InputError(fmt::format(
          "--base-config: {}\nFor the base, give --base-layers and --base-width in its place.",
          error.what()));
    }
    if (base.model.arch() != target.model.arch())
      throw InputError("the base must have the same stacks as the model.");
  } else if (!arguments.has("--base-layers") && !arguments.has("--base-width")) {
    throw InputError(
        "the tuned model is missing. Give --base-config, or --base-layers and --base-width.");
  }
  if (arguments.has("--base-layers")) base.model = read_base_layers(arguments, base.model);
  const auto width = given(arguments, "--base-width", whole("", 1, max_width));
  for (const Side side : base.model.sides()) {
    Shape& shape = base.shapes[side];
    const double ratio = quotient(width.value_or(shape.width), shape.width);
    const auto scaled = [&](std::int64_t size) {
      return std::max<std::int64_t>(1, std::llround(ratio * static_cast<double>(size)));
    };
    shape.width = scaled(shape.width);
    shape.head_size = scaled(shape.size_of_head());  // In place of the heads, which must be whole.
    shape.ffn = given(arguments, "--base-ffn", whole("", 1, max_ffn)).value_or(scaled(shape.ffn));
    base.outputs[side] = scaled(base.outputs[side]);
    if (side != base.model.sides().back()) continue;
    for (auto& [role, size] : base.other_ffns) size = scaled(size);
  }
  return base;
}

struct ScaleHandler {
  Tuned tuned{};
  std::optional<double> adamw_lr{};
  TransferRule rule{};
  std::array<std::optional<double>, 4> run_sizes{};

  Table table() {
    Outline later;
    Recipe recipe;
    const auto only_flags = [](const Table& read_later) { return Table{{{read_later.flags()}}}; };
    return section(
               "What was tuned",
               {option("--lr", tuned.lr, positive(),
                       "The base's learning rate at the schedule's peak."),
                option("--weight-decay", tuned.decay, number_below(1e6),
                       "The base's weight decay."),
                option("--eps", tuned.epsilon, number_below(1), "The base's epsilon."),
                option("--betas", tuned.betas, list_of(number_below(1)), "The base's two betas."),
                option("--optimizer", rule.optimizer, choice<Optimizer>(), "Default: adam."),
                option("--muon-scaling", rule.muon, choice<MuonScaling>(),
                       "PyTorch's adjust_lr_fn. Default: original."),
                option("--adamw-lr", adamw_lr, positive(),
                       "Under Muon, the learning rate of the AdamW beside it.")}) +
           section(
               "The two runs, all four or none",
               {option(run_flags[0], run_sizes[0], token_count(), "Tokens in a step of the base."),
                option(run_flags[1], run_sizes[1], token_count(), "Tokens in its whole run."),
                option(run_flags[2], run_sizes[2], token_count(),
                       "Tokens in a step of the launch."),
                option(run_flags[3], run_sizes[3], token_count(),
                       "Tokens in the whole launch. k, M, B and T are powers of ten.")}) +
           section("The base",
                   {{{{"--base-config", "FILE", "The tuned model's configuration."},
                      {"--base-layers", "L|N,M", "Its depth, in place of the file."},
                      {"--base-width", "D",
                       "Its width, with the other sizes in the same ratios to it."},
                      {"--base-ffn", "D", "Its feed-forward width, where that has another ratio."},
                      {"--scheme", "NAME|FILE",
                       "own, completep, depth-mup, deepnorm or a scheme file. Default: deepnorm "
                       "for a post-norm model, and else own."}}}}) +
           only_flags(model_settings(later.model) + size_settings(later.shapes, later.model))
               .without(
                   {"--ffn", "--positions", "--qk-norm", "--biases", "--norm", "--sublayers"}) +
           section("Shape",
                   {{{{"--ffn", "D", "The feed-forward width. Default: four times the width."}}}}) +
           section("Output", {json_flag()});
  }

  void give_settings(ModelPlan& plan) const {
    const bool is_muon = rule.optimizer == Optimizer::muon;
    for (ParameterPlan& tensor : plan.tensors) {
      tensor.tuned = tensor.takes_muon ? Tuned{tuned.lr, tuned.decay} : tuned;
      if (!is_muon || tensor.takes_muon) continue;
      if (adamw_lr || rule.muon == MuonScaling::original) tensor.tuned->lr = adamw_lr;
    }
    if (is_muon && !adamw_lr && rule.muon == MuonScaling::original) {
      plan.warnings.emplace_back(
          "a Muon rate of the original scaling is far too high for the AdamW beside it, so its "
          "groups have only multipliers. Give the base's as --adamw-lr.");
    }
  }

  ModelPlan planned(Arguments& arguments) {
    if (!tuned.lr)
      throw InputError("--lr is missing. Give the learning rate that was tuned on the base.");
    if (arguments.has("--betas") && tuned.betas.size() != 2)
      throw InputError("--betas takes two numbers, as in 0.9,0.95.");
    for (const char* flag : {"--muon-scaling", "--adamw-lr"}) {
      if (arguments.has(flag) && rule.optimizer != Optimizer::muon)
        throw InputError(
            fmt::format("{} is for Muon. Add --optimizer muon, or leave it out.", flag));
    }
    const auto runs = checked_runs(run_sizes, run_flags);
    if (!arguments.has("--config")) arguments.set_default("--arch", "decoder");
    Outline target = read_outline(arguments);
    const Scheme scheme =
        load_scheme(arguments.text("--scheme").value_or(target.sites.sum ? "deepnorm" : "own"));
    if (!arguments.has("--config")) target.sites = scheme.norm_sites;
    if (scheme.norm_sites.sum && !target.sites.sum) {
      throw InputError(
          fmt::format("{} is for a post-norm model, and the config does not say that this is one. "
                      "Leave --scheme out, or give the model by its flags.",
                      scheme.name));
    }
    Outline base = read_base_outline(arguments, target);
    if (base.sites.sum != target.sites.sum)
      throw InputError(
          "only one of the base and the model is post-norm. Tune a base with the model's own "
          "block.");
    rule.transfer = transfer_of(scheme);
    ModelPlan plan = plan_outlines(base, target, scheme, rule, runs);
    give_settings(plan);
    if (arguments.config_says("state_space") || arguments.config_says("latent_attention")) {
      plan.warnings.emplace_back(
          "the model has state-space, linear or latent attention, whose matrices a config does not "
          "list. Each takes 1 over the ratio of its own inputs: deepnorm.torch.plan finds them.");
    }
    return plan;
  }

  Report run(Arguments& arguments) {
    const bool is_saved = !arguments.files().empty();
    if (const std::string more = arguments.words_without({"--json"}); is_saved && !more.empty()) {
      throw InputError(
          fmt::format("{} is taken as a saved plan, which settles everything. If it is part of a "
                      "list, join that with commas. Otherwise leave out{}.",
                      in_quotes(arguments.files().front()), more));
    }
    if (arguments.files().size() > 1) throw InputError("scale prints one saved plan at a time.");
    const ModelPlan plan =
        is_saved ? read_model_plan(read_json_file(arguments.files().front(), max_plan_bytes))
                 : planned(arguments);
    for (const std::string& warning : plan.warnings) arguments.say("warning", printable(warning));
    Json json{{"schema", json_schema}, {"command", "scale"}};
    json.update(model_plan_json(plan));
    return finish(arguments, {model_plan_text(plan), json});
  }
};

}  // namespace

std::optional<double> parameter_ratio(Arguments& arguments, const Model& model,
                                      const Recipe& recipe) {
  if (!arguments.has("--config") || !arguments.has("--base-config") || !takes_own_rule(recipe) ||
      model.count(Branch::convolution) > 0)
    return std::nullopt;
  return if_readable([&] {
    const Outline target = read_outline(arguments);
    return std::optional(parameters_in(target) /
                         parameters_in(read_base_outline(arguments, target)));
  });
}

Command scale_command() {
  Command command = with_handler(
      ScaleHandler{},
      {"scale",
       "Give a launch its learning rates and weight decays, from those tuned on a small model.",
       {"deepnorm-calc scale --base-layers 6 --base-width 512 --layers 36 --width 4096 --lr 3e-3 "
        "--weight-decay 0.1 --base-batch-tokens 128k --base-tokens 2B --batch-tokens 4M --tokens "
        "1T"},
       "A plan that deepnorm.torch saved, to print it."});
  command.files_are_optional = true;
  return command;
}

}  // namespace deepnorm
