#pragma once

#include "cli/command.hpp"
#include "deepnorm/plan.hpp"

namespace deepnorm {

/// The flags that name a model's stacks, and those that name the recipe for them.
FlagGroup model_flags();
FlagGroup recipe_flags();
/// --width, --ffn, --heads, --activation and --norm.
FlagGroup shape_flags(const Shape& defaults = {});

/// The flag that sets `name` for one stack: --name for a single stack, --encoder-name for two.
std::string flag_for(const Arguments& arguments, Arch arch, Side side, std::string_view name);

/// In all of these, a flag wins over --config, and the keys used are noted on standard error.
Arch read_arch(const Arguments& arguments);
/// `default_depth` serves without a depth flag or --config; without it, that is an error.
Model read_model(const Arguments& arguments, std::optional<std::int64_t> default_depth = {});
/// Without --config, `found` gives all that no flag does.
Model read_model_over(const Arguments& arguments, const Model& found);
Recipe read_recipe(const Arguments& arguments, const Model& model);
/// For a command that takes no step. One set of flags can then serve every command.
Recipe read_recipe_without_rates(const Arguments& arguments, const Model& model);
Shape read_shape(const Arguments& arguments, const Shape& defaults = {});
/// Takes the activation and the norm from --config, but none of its sizes.
Shape read_small_shape(const Arguments& arguments, const Shape& defaults);
/// A size by its flag, or else by a setting of the config.
std::optional<std::int64_t> given_size(const Arguments& arguments, const std::string& flag,
                                       std::string_view setting, Side side);
/// One stack's true sizes, with --kv-heads and --head-size.
Sizes read_sizes(const Arguments& arguments, Side side);
/// A sentence for each thing in --config that the simulator cannot model, and what it runs instead.
std::vector<std::string> simulation_caveats(const Arguments& arguments, const Shape& run);

/// Warns on standard error where the recipe is known not to hold, and returns those warnings.
std::vector<std::string> warn_about(const Model& model, const Recipe& recipe);

}  // namespace deepnorm
