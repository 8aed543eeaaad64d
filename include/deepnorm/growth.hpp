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
  /// Of each group's reach, where there is a slope.
  PerGroup<double> of_group{};
};

Growth predict_growth(const Model& model, const Recipe& recipe, Optimizer optimizer);

/// The slope of log(reach) against log(width), at one depth and one head size, for a group whose
/// matrices or vectors take the step.
double predict_width_growth(const Recipe& recipe, Optimizer optimizer, bool is_matrix);

/// For a post-norm stack with a convolution branch, whose inner norm cancels β: the α that bounds
/// an SGD step again. Empty for other stacks.
std::optional<double> restoring_alpha(const Stack& stack, const StackConstants& constants);

}  // namespace deepnorm
