#pragma once

#include "cli/command.hpp"
#include "deepnorm/constants.hpp"

namespace deepnorm {

/// The flags that name a model's stacks, and those that name the recipe for them.
FlagGroup model_flags();
FlagGroup recipe_flags();
/// --width, --ffn, --heads, --activation and --norm.
FlagGroup shape_flags(const Shape& defaults = {});

/// `default_depth` serves when no flag gives one; without it, a missing depth is an error.
Model read_model(const Arguments& arguments, std::optional<std::int64_t> default_depth = {});
Recipe read_recipe(const Arguments& arguments, const Model& model);
Shape read_shape(const Arguments& arguments, const Shape& defaults = {});

/// Warns on standard error where the recipe is known not to hold, and returns those warnings.
std::vector<std::string> warn_about(const Model& model, const Recipe& recipe);

}  // namespace deepnorm
