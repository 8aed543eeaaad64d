#pragma once

#include <optional>
#include <string>
#include <vector>

#include "deepnorm/constants.hpp"

namespace deepnorm {

/// A constant passes within this share of the derived one. That admits three digits, and the
/// paper's own rounding of 0.8138 to 0.81.
inline constexpr double check_tolerance = 0.01;

struct ConstantFinding {
  Side side = Side::encoder;
  /// "alpha", "beta" or "branch".
  std::string constant;
  double given = 0;
  double expected = 0;
  /// A stable name for the likeliest mistake, such as "sign_flipped"; "other_depth"; or "unknown".
  std::string mistake{};
  /// The mistake in words, with any other that gives the same value.
  std::string message{};
};

/// Compares the recipe's fixed α and β with those that its scheme derives for the model. Returns
/// one finding for each that is wrong. With a conv branch, restoring_alpha() passes too. Throws
/// InputError if there is no constant to check.
///
/// `branch` is for code that multiplies each branch by a number b. Under a norm on the sum only α/b
/// counts, so LN(x + f(x)/α) passes. Where b is given and α is not, α is 1.
std::vector<ConstantFinding> check_constants(const Model& model, const Recipe& recipe,
                                             const PerSide<std::optional<double>>& branch);

}  // namespace deepnorm
