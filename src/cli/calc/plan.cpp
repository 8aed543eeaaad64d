#include <fmt/format.h>

#include <algorithm>

#include "cli/calc/commands.hpp"
#include "cli/calc/plan_report.hpp"
#include "cli/config_flag.hpp"
#include "cli/model_flags.hpp"
#include "cli/output.hpp"
#include "theory/roles.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

/// The sizes that shape a listed tensor and that nobody gave, as flags.
std::string defaults_taken(const Arguments& arguments, const Plan& plan) {
  if (arguments.has("--config")) return {};
  std::vector<std::string> flags;
  for (const PlannedTensor& tensor : plan.tensors) {
    const Sizes& sizes = plan.sizes[tensor.side];
    const auto own = is_feed_forward(tensor.matrix.role) ? std::pair("--ffn", sizes.ffn)
                                                         : std::pair("--heads", sizes.heads);
    for (const auto& [flag, size] : {std::pair("--width", sizes.width), own}) {
      const std::string words = fmt::format("{} {}", flag, size);
      if (!arguments.has(flag) && std::count(flags.begin(), flags.end(), words) == 0)
        flags.push_back(words);
    }
  }
  return join(flags, " ");
}

/// A state-space mixer counts as attention, but has none of its tensors.
bool lacks_attention(const Arguments& arguments, Side side) {
  ModelConfig* config = given_config(arguments);
  return config != nullptr && config->says("state_space").value_or(false) &&
         !given_size(arguments, "--heads", "heads", side);
}

std::vector<std::string> warn_about_plan(const Arguments& arguments, const Plan& plan) {
  const Model& model = plan.answer.model;
  std::vector<std::string> warnings;
  ModelConfig* config = given_config(arguments);
  const auto says = [&](const char* setting) {
    return config != nullptr && config->says(setting).value_or(false);
  };
  if (const std::string defaults = defaults_taken(arguments, plan); !defaults.empty()) {
    warnings.push_back(
        fmt::format("these numbers are for the default {}. Give your own.", defaults));
  }
  if (config != nullptr && plan.answer.recipe.scheme.placement == Placement::post) {
    // Hugging Face leaves the key out where it has its default, which for most families is true.
    const std::optional<bool> tied = config->says("tied_head");
    if (tied.value_or(model.arch() != Arch::encoder)) {
      warnings.push_back(fmt::format(
          "the file {}: {}", tied ? "ties the head" : "does not untie the head", tied_head_risk));
    }
  }
  if (model.count(Branch::convolution) > 0 || says("state_space") || says("latent_attention")) {
    warnings.emplace_back(
        "the model has convolution, state-space, linear or latent attention branches, whose "
        "tensors the plan does not list. Give each one's input and output projection gain beta.");
  }
  report_config(arguments);
  for (const std::string& warning : warnings) print_warning(warning);
  for (const std::string& other : warn_about(model, plan.answer.recipe)) warnings.push_back(other);
  return warnings;
}

Exit run_plan(const Arguments& arguments) {
  Plan plan{.answer = read_answer(arguments)};
  const Model& model = plan.answer.model;
  if (const auto name = arguments.text("--base-init")) plan.base = BaseInit::named(*name);
  for (const Side side : model.sides()) plan.sizes[side] = read_sizes(arguments, side);
  plan.tensors = plan_initialization(model, plan.answer.constants, plan.sizes);
  std::erase_if(plan.tensors, [&](const PlannedTensor& tensor) {
    return !is_feed_forward(tensor.matrix.role) && lacks_attention(arguments, tensor.side);
  });
  Json json = plan_json(plan);
  json["warnings"] = warn_about_plan(arguments, plan);
  add_config_json(arguments, json);
  print(arguments.has("--json") ? json.dump() : plan_text(plan));
  return Exit::done;
}

}  // namespace

Flag base_init_flag(const std::string& purpose) {
  return {"--base-init", "NAME",
          purpose +
              ": xavier, pytorch, fairseq, kaiming, normal:0.02, gpt2:0.02, torch-layer, "
              "torch-transformer, t5 or lecun."};
}

Command plan_command() {
  FlagGroup shape = shape_flags();
  shape.flags.push_back({"--kv-heads", "H", "Key and value heads, if they are grouped."});
  shape.flags.push_back({"--head-size", "D", "Default: the width over the heads."});
  return {.name = "plan",
          .summary = "Give the shape, gain and standard deviation of each kind of tensor.",
          .examples = {"deepnorm-calc plan --arch encoder -N 100 --width 512 --ffn 2048 --heads 8",
                       "deepnorm-calc plan --arch decoder -M 24 --width 1024 --ffn 4096 --heads 16 "
                       "--base-init normal:0.02"},
          .groups = {model_flags(),
                     recipe_flags(),
                     shape,
                     {"Output",
                      {base_init_flag("Also give the factor that scales weights drawn this way"),
                       {"--optimizer", "NAME",
                        "sgd, adam or lamb: whose multipliers --base-layers gives."},
                       json_flag()}}},
          .run = run_plan};
}

}  // namespace deepnorm
