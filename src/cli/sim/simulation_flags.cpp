#include "cli/sim/simulation_flags.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/engine.hpp"
#include "cli/model_flags.hpp"
#include "cli/output.hpp"
#include "cli/sim/result_output.hpp"
#include "deepnorm/error.hpp"
#include "formats/numbers.hpp"
#include "formats/scheme_json.hpp"
#include "theory/reach.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

/// The schemes beside the first share its rounding and its base depth, but not its fixed constants.
void add_compared(std::vector<Recipe>& recipes, const std::string& list) {
  if (fold_name(list) == "none") return;
  const Recipe first = recipes.front();
  std::vector<Recipe> given = recipes;
  for (const std::string_view name : split(list, ',')) {
    if (fold_name(name) == "none")
      throw InputError("--compare has none among its schemes. Give none alone, or leave it out.");
    Recipe recipe{.scheme = load_scheme(std::string(name)), .exact = first.exact};
    if (takes_base_depth(recipe.scheme)) recipe.base = first.base;
    if (std::find(given.begin(), given.end(), recipe) != given.end()) continue;
    given.push_back(recipe);
    // Results are told apart by their names.
    const auto has_its_name = [&](const Recipe& other) {
      return other.scheme.name == recipe.scheme.name;
    };
    if (std::any_of(recipes.begin(), recipes.end(), has_its_name)) {
      recipe.scheme.name += recipe.scheme == first.scheme && first.has_fixed_constants()
                                ? " (derived)"
                                : fmt::format(" ({})", given.size());
    }
    recipes.push_back(recipe);
  }
}

}  // namespace

Flag seed_flag() { return {"--seed", "S", "Fixes every random number. Default: 0."}; }

std::uint64_t read_seed(const Arguments& arguments) {
  const std::string text = arguments.text("--seed").value_or("0");
  if (const std::optional<std::uint64_t> seed = parse_unsigned(text)) return *seed;
  throw InputError(
      fmt::format("--seed is {}. Give a whole number from 0 to 2^64 - 1.", in_quotes(text)));
}

std::vector<FlagGroup> simulation_flags(const Simulation& defaults,
                                        const std::string& default_compare, std::vector<Flag> own) {
  own.insert(
      own.begin(),
      {{"--compare", "A,B|none",
        fmt::format("More schemes, shown beside --scheme. Default: {}.", default_compare)},
       {"--optimizer", "NAME",
        fmt::format("sgd, adam or lamb. Default: {}.", name_of(defaults.optimizer))},
       {"--train", "SET",
        fmt::format("The tensors that move: matrices; linear (their biases too); or all (norms "
                    "too). Default: {}.",
                    name_of(defaults.trained))},
       {"--batch", "B", fmt::format("Sequences in a batch. Default: {}.", defaults.batch)},
       {"--seq", "T", fmt::format("Tokens in a sequence. Default: {}.", defaults.sequence_length)},
       seed_flag()});
  return {model_flags(),       recipe_flags(),    shape_flags(),
          {"Experiment", own}, execution_flags(), result_flags()};
}

Simulation read_simulation(const Arguments& arguments, const Simulation& defaults,
                           const std::string& default_compare) {
  Simulation s = defaults;
  s.recipes = {read_recipe(arguments, s.model)};
  add_compared(s.recipes, arguments.text("--compare").value_or(default_compare));
  s.shape = read_shape(arguments);
  s.batch = arguments.whole("--batch", 1, max_tokens).value_or(s.batch);
  s.sequence_length = arguments.whole("--seq", 1, max_sequence_length).value_or(s.sequence_length);
  s.optimizer = arguments.choice<Optimizer>("--optimizer").value_or(s.optimizer);
  s.trained = arguments.choice<Trained>("--train").value_or(s.trained);
  s.seed = read_seed(arguments);
  s.caveats = simulation_caveats(arguments, s.shape);
  for (const std::string& caveat : s.caveats) print_note(caveat);
  warn_about(s.model, s.recipes.front());
  return s;
}

FlagGroup execution_flags() {
  return {"Machine",
          {{"--backend", "NAME", "auto, reference, simd or cuda. Default: auto, which is simd."},
           {"--precision", "NAME", "float32, or float64 on reference. Default: float32."},
           {"--threads", "N", "Default: the cores that this process may use."},
           {"--max-memory", "SIZE", "Such as 2G or 512M. Default: 70% of what is free."}}};
}

Execution read_execution(const Arguments& arguments) {
  Execution execution{
      .backend = arguments.choice<BackendKind>("--backend").value_or(BackendKind::automatic),
      .precision = arguments.choice<Precision>("--precision").value_or(Precision::float32)};
  if (const auto threads = arguments.whole("--threads", 1, max_threads)) {
    execution.threads = static_cast<int>(*threads);
  }
  if (const auto text = arguments.text("--max-memory")) {
    execution.max_memory = parse_bytes(*text);
    const double bytes = execution.max_memory.value_or(0);
    if (bytes <= 0 || (bytes < 1e6 && parse_real(*text))) {
      throw InputError(fmt::format(
          "--max-memory is {}. Give a size with its unit, such as 2G or 512M.", in_quotes(*text)));
    }
  }
  return execution;
}

}  // namespace deepnorm
