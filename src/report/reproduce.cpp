#include <fmt/format.h>

#include "backend/engine.hpp"
#include "formats/scheme_json.hpp"
#include "report/figure.hpp"
#include "report/probe_report.hpp"
#include "report/settings_json.hpp"
#include "report/training_report.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

std::string model_words(const Model& model) {
  std::string words = " --arch " + name_of(model.arch());
  for (const Side side : model.sides()) {
    const Stack& stack = model.stack(side);
    words += fmt::format(" {} {}", depth_flag(side), stack.layers);
    if (stack.pattern == paper_pattern(model.arch(), side)) continue;
    words += fmt::format(" --{}-pattern {}", name_of(side), pattern_text(stack.pattern));
  }
  return words;
}

/// Adds a command to `commands` for each scheme that needs a file.
std::string recipe_words(const Simulation& simulation, std::vector<std::string>& commands) {
  std::vector<std::string> names;
  for (const Recipe& recipe : simulation.recipes) {
    const bool has_file = !is_built_in(recipe.scheme);
    names.push_back(has_file ? fmt::format("scheme-{}.json", names.size() + 1)
                             : recipe.scheme.name);
    if (!has_file) continue;
    commands.push_back(fmt::format("printf '%s\\n' {} > {}",
                                   shell_word(scheme_json(recipe.scheme).line()), names.back()));
  }
  const Recipe& first = simulation.recipes.front();
  std::string words =
      fmt::format(" --scheme {} --compare {}{}", names.front(),
                  names.size() == 1 ? "none" : join({names.begin() + 1, names.end()}, ","),
                  first.exact ? " --exact" : "");
  std::vector<std::string> base;
  for (const Side side : simulation.model.sides()) {
    if (first.alpha[side])
      words += fmt::format(" --{}-alpha {}", name_of(side), *first.alpha[side]);
    if (first.beta[side]) words += fmt::format(" --{}-beta {}", name_of(side), *first.beta[side]);
    if (first.base) base.push_back(std::to_string(first.base->stack(side).layers));
  }
  return words + (base.empty() ? "" : " --base-layers " + join(base, ","));
}

std::string run_words(const JsonField& settings, bool is_training) {
  if (is_training) {
    const TrainingSettings run = read_training_settings(settings);
    return fmt::format(" --lr {} --steps {} --warmup {}", run.learning_rate, run.steps, run.warmup);
  }
  const ProbeSettings run = read_probe_settings(settings);
  std::vector<std::string> depths;
  for (const std::int64_t depth : run.depths) depths.push_back(std::to_string(depth));
  return fmt::format(" --depths {} --trials {}{}", join(depths, ","), run.trials,
                     run.learning_rate ? fmt::format(" --lr {}", *run.learning_rate) : "");
}

}  // namespace

// Every word is rebuilt from a parsed value, so nothing in a file can reach the reader's shell.
std::vector<std::string> reproducing_commands(const JsonField& document) {
  const std::string command = saved_command(document);
  const JsonField settings = document["settings"];
  const Simulation s = read_simulation(settings);
  std::vector<std::string> commands;
  const std::string recipes = recipe_words(s, commands);
  commands.push_back(fmt::format(
      "deepnorm-sim {}{}{} --width {} --ffn {} --heads {} --activation {} --norm {} --batch {} "
      "--seq {} --optimizer {} --train {}{} --seed {} --backend {} --precision {} --html "
      "report.html",
      command, model_words(s.model), recipes, s.shape.width, s.shape.ffn, s.shape.heads,
      name_of(s.shape.activation), name_of(s.shape.norm), s.batch, s.sequence_length,
      name_of(s.optimizer), name_of(s.trained), run_words(settings, command == "train"), s.seed,
      name_of(settings["backend"].choice<BackendKind>()),
      name_of(settings["precision"].choice<Precision>())));
  return commands;
}

}  // namespace deepnorm
