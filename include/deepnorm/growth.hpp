#pragma once

#include <optional>
#include <string>

#include "deepnorm/constants.hpp"

namespace deepnorm {

/// The slope of log(update) against log(depth) that theory predicts at great depth. A slope of 0
/// is the paper's O(1).
struct Growth {
  /// Empty if the theory does not cover the recipe.
  std::optional<PerTrained<double>> slope;
  /// Why it is not covered.
  std::string reason;
};

Growth predict_growth(const Model& model, const Recipe& recipe, Optimizer optimizer);

/// For a post-norm stack with a convolution branch, whose inner norm cancels β: the α that bounds
/// an SGD step again. Empty for other stacks.
std::optional<double> restoring_alpha(const Stack& stack, const StackConstants& constants);

}  // namespace deepnorm
