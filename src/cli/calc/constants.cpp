#include <fmt/format.h>

#include "cli/calc/answer.hpp"
#include "cli/calc/commands.hpp"
#include "cli/config_flag.hpp"
#include "cli/model_flags.hpp"
#include "cli/output.hpp"
#include "formats/table.hpp"

namespace deepnorm {
namespace {

Exit run_constants(const Arguments& arguments) {
  const Answer answer = read_answer(arguments);
  const std::vector<std::string> steps =
      arguments.has("--explain") ? explanation(answer) : std::vector<std::string>{};
  if (arguments.has("--json")) {
    Json json = answer_json(answer);
    json["warnings"] = warn_about(answer.model, answer.recipe);
    if (!steps.empty()) json["explanation"] = steps;
    add_config_json(arguments, json);
    print(json.dump());
    return Exit::done;
  }
  std::string text = answer_text(answer) + (steps.empty() ? "" : "\nDerivation\n");
  int number = 0;
  for (const std::string& step : steps) text += wrapped(fmt::format("  {}. {}", ++number, step), 5);
  print(text);
  warn_about(answer.model, answer.recipe);
  return Exit::done;
}

}  // namespace

Answer read_answer(const Arguments& arguments) {
  const Model model = read_model(arguments);
  const Recipe recipe = read_recipe(arguments, model);
  return {.model = model,
          .recipe = recipe,
          .constants = derive(model, recipe),
          .named_optimizer = arguments.choice<Optimizer>("--optimizer"),
          .mup = arguments.has("--mup")};
}

Command constants_command() {
  return {.name = "",
          .summary = "Derive DeepNorm's alpha and beta for a Transformer of any depth.",
          .examples = {"deepnorm-calc --arch encdec -N 100 -M 100",
                       "deepnorm-calc --arch decoder -M 80 --json",
                       "deepnorm-calc --arch decoder -M 200 --optimizer adam --base-layers 12",
                       "deepnorm-calc --arch encoder -N 24 --pattern ffn,attn,ffn --explain"},
          .groups = {model_flags(),
                     recipe_flags(),
                     {"Output",
                      {{"--optimizer", "NAME",
                        "sgd, adam (also adamw) or lamb: predict the growth with depth, and give "
                        "the multipliers for it. It never changes the constants."},
                       {"--mup", "", "Give the equivalent branch multiplier and learning rates."},
                       {"--explain", "", "Show the derivation, with this model's numbers."},
                       json_flag()}}},
          .run = run_constants};
}

}  // namespace deepnorm
